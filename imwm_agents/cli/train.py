"""`imwm train`."""

import os
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import gymnasium as gym

from imwm_agents.cli.options import (
    DEFAULT_OUTPUT_OPTIONS,
    CamerasFlag,
    DeviceFlag,
    OutputFlags,
    ProprioFlag,
)
from imwm_agents.cli.outputs import get_work_directory, reserve_output_file
from imwm_agents.evaluation.protocol import MAX_SEED
from imwm_agents.training.config import MAX_STEP_COUNT, TrainingConfig
from imwm_agents.utils.files import ensure_zip_suffix
from imwm_agents.utils.validation import validate_integer
from imwm_envs import GoalEnv, task_name
from imwm_envs.simulator import REFERENCE_SIZE
from imwm_envs.spaces import FRAME_KEY, GOAL_PREFIX, PROPRIO_KEY

if TYPE_CHECKING:
    from imwm_agents.data import Demonstrations
    from imwm_agents.models import LeWM

DEFAULT_BLOCK_LENGTH = 5
MAX_BLOCKS_PER_SECOND = 6


def run_train(
    task: str | None = None,
    /,
    demos: str | None = None,
    image_key: str | None = None,
    observation_keys: tuple[str, ...] | None = None,
    cameras: CamerasFlag = None,
    proprio: ProprioFlag = False,
    visuals: str | None = None,
    world_model: str | None = None,
    released: bool = False,
    block_length: int | None = None,
    setpoint_actions: bool | None = None,
    steps: int | None = None,
    seed: int = 0,
    disable_augmentation: tuple[str, ...] = (),
    device: DeviceFlag = "auto",
    output_options: OutputFlags = DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Train an agent and write it as a zip file, with TensorBoard logs in tensorboard/ beside it.

    :param task: tworoom, reacher, pusht or cube. Omit it for demonstrations of any other task.
    :param demos: A file from `imwm collect`, a LeRobot directory or hf:// id, or a robomimic, stable-worldmodel,
        OGBench, Minari or Diffusion Policy dataset. By default, demonstrations are collected first.
    :param image_key: The dataset's name of the first camera, which becomes `observation`.
    :param observation_keys: The inputs of --demos to use. By default, every camera and the robot's own state.
    :param visuals: portable or reference. By default, that of the world model or the demonstrations.
    :param world_model: A LeWM's directory, weights file or hub id. It stays frozen, and the other networks are trained.
    :param released: --world-model is the task's released LeWM, so its published action statistics apply.
    :param block_length: Environment steps per action block: the frame skip that --world-model was trained with. By
        default 5, or a sixth of a second if the dataset's rate is higher than 30 steps a second.
    :param setpoint_actions: Whether actions are absolute targets for the robot's state. By default, the data decides.
    :param steps: Gradient steps over all stages. The default depends on the task.
    :param seed: Determines the collected data and the training.
    :param disable_augmentation: Augmentations that would destroy the task's signal: any of background, distractors,
        pose, lighting, color, blur, noise and compression.
    """
    if task is not None:
        task = task_name(task)
    if task is None and demos is None:
        raise ValueError("train requires a task or --demos, got neither.")
    _validate_dependency("--released", released, "a task", task)
    _validate_dependency("--released", released, "--world-model", world_model)
    _validate_dependency("--observation-keys", observation_keys, "--demos", demos)
    if (cameras or proprio) and demos is not None:
        raise ValueError("--cameras and --proprio apply without --demos. Pass --image-key and --observation-keys.")
    _validate_dependency("--image-key", image_key, "--demos", demos)
    _validate_dependency("--visuals", visuals, "a task", task)
    validate_integer("--seed", seed, 0, MAX_SEED)
    if steps is not None:
        validate_integer("--steps", steps, 1, MAX_STEP_COUNT)
    training = TrainingConfig(disabled_augmentations=disable_augmentation)

    from torch.distributed import is_torchelastic_launched

    from imwm_agents.agent import IMWMAgent
    from imwm_agents.cli.training_summary import TrainingSummary
    from imwm_agents.data import open_demonstrations
    from imwm_agents.models import LeWM
    from imwm_agents.models.config import MAX_SIZES, choose_model_config
    from imwm_agents.observations import get_input_shapes

    if block_length is not None:
        validate_integer("--block-length", block_length, 1, MAX_SIZES["block_length"])
    if output_options.output is not None:
        output_options = replace(output_options, output=ensure_zip_suffix(output_options.output))
    settings = (task, demos, image_key, visuals, world_model, released, block_length, steps, seed, training, device)
    input_settings = (observation_keys, cameras, proprio, setpoint_actions)
    work_directory = get_work_directory(output_options, "train", *settings, *input_settings)
    name = task or "agent"
    # Every rank ends with the same weights, so only one writes.
    is_rank_zero = not is_torchelastic_launched() or os.environ["RANK"] == "0"

    with ExitStack() as stack:
        path = None
        if is_rank_zero:
            path = stack.enter_context(reserve_output_file(output_options, f"{name}.zip", work_directory))
        dataset = stack.enter_context(open_demonstrations(demos, image_key)) if demos else None
        block_length = block_length or _choose_block_length(None if world_model else dataset)
        lewm = None
        if world_model:
            lewm = LeWM.from_pretrained(world_model, released=task if released else None, block_length=block_length)
        env = make_training_env(task, visuals, dataset, lewm, cameras, proprio)
        keys = _select_observation_keys(env, dataset, observation_keys, is_single_camera=lewm is not None)
        model = choose_model_config(get_input_shapes(env.observation_space, keys), gym.spaces.flatdim(env.action_space))
        if lewm is not None:
            _validate_block_length(lewm, env)
        log_directory = work_directory.parent / "tensorboard" if is_rank_zero else None
        agent = IMWMAgent(
            env,
            dataset,
            observation_keys=keys,
            model=replace(model, block_length=block_length, setpoint_actions=setpoint_actions),
            world_model=lewm,
            training=training,
            tensorboard_log=log_directory,
            seed=seed,
            device=device,
        )
        agent.learn(
            steps,
            TrainingSummary(dataset) if is_rank_zero else None,
            tb_log_name=name,
            progress_bar=is_rank_zero,
            workspace=work_directory,
        )
        agent.logger.close()
        if path is not None:
            agent.save(path)


def _choose_block_length(demos: Demonstrations | None) -> int:
    if demos is None or not demos.steps_per_second:
        return DEFAULT_BLOCK_LENGTH
    return max(round(demos.steps_per_second / MAX_BLOCKS_PER_SECOND), DEFAULT_BLOCK_LENGTH)


def _select_observation_keys(
    env: gym.Env, demos: Demonstrations | None, requested_keys: tuple[str, ...] | None, is_single_camera: bool
) -> tuple[str, ...]:
    if demos is not None and requested_keys is not None:
        keys = [key for key in requested_keys if key not in (FRAME_KEY, demos.frame_name)]
        return (FRAME_KEY, *demos.select_inputs(keys).inputs)
    if demos is not None:
        return (FRAME_KEY,) if is_single_camera else (FRAME_KEY, *demos.default_keys)
    assert isinstance(env.observation_space, gym.spaces.Dict)
    further_keys = [key for key in env.observation_space if key != FRAME_KEY and not key.startswith(GOAL_PREFIX)]
    return (FRAME_KEY, *sorted(further_keys, key=lambda key: key == PROPRIO_KEY))


def make_training_env(
    task: str | None,
    visuals: str | None,
    demos: Demonstrations | None,
    lewm: LeWM | None,
    cameras: tuple[str, ...] | None = None,
    proprio: bool = False,
) -> gym.Env:
    """Create the environment that SB3's constructor requires. Training reads only its spaces and its task.

    Its images have the shape of `lewm`'s if there is one, because training resizes the demonstrations to that.
    """
    from imwm_agents.data.dataset_env import DatasetEnv

    image_shape = None
    if lewm is not None:
        image_shape = tuple(lewm.image_shape)
        visuals = visuals or lewm.visuals
    if demos is not None:
        if task and demos.task and task != demos.task:
            raise ValueError(f"The task is {task!r}, but that of --demos is {demos.task!r}.")
        image_shape = image_shape or tuple(demos.frames.shape[1:])
        task = task or demos.task
        visuals = visuals or demos.visuals
        if task is None:
            return DatasetEnv(demos, image_shape)
        cameras = demos.cameras
        proprio = demos.task is not None and PROPRIO_KEY in demos.inputs

    assert task is not None
    has_reference_size = image_shape is not None and image_shape[0] == REFERENCE_SIZE
    env = GoalEnv(
        task, visuals=visuals or ("reference" if has_reference_size else "portable"), cameras=cameras, proprio=proprio
    )
    rendered_shape = (env.simulator.image_size, env.simulator.image_size, 3)
    if lewm is None or demos is None or tuple(lewm.image_shape) == rendered_shape:
        return env
    warnings.warn(
        f"--world-model takes images of shape {image_shape}, but {task} renders {rendered_shape}. The agent is not "
        "tied to the built-in task: evaluate it from Python, on an environment that resizes its images.",
        stacklevel=1,
    )
    resized_env = DatasetEnv(demos, image_shape)
    resized_env.action_space = env.action_space
    return resized_env


def _validate_dependency(flag: str, value: object, requirement: str, required_value: object) -> None:
    if value and not required_value:
        raise ValueError(f"{flag} requires {requirement}.")


def _validate_block_length(lewm: LeWM, env: gym.Env) -> None:
    action_size = gym.spaces.flatdim(env.action_space)
    if lewm.block_size != lewm.block_length * action_size:
        raise ValueError(
            f"--world-model takes action blocks of {lewm.block_size} elements, but --block-length {lewm.block_length} "
            f"and actions of size {action_size} give {lewm.block_length * action_size}. "
            "Set --block-length to the frame skip that the model was trained with."
        )
