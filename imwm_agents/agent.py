"""The SB3 algorithm around the policy: training, callbacks, logging, saving and loading."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym
import torch
from rich.progress import Progress
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import get_system_info

from imwm_agents.checkpoint.hub import parse_repo_id, upload_agent
from imwm_agents.checkpoint.metadata import AgentMetadata, TrainingRecord
from imwm_agents.data import Demonstrations, open_demonstrations
from imwm_agents.data.collection import collect_temporarily
from imwm_agents.data.dataset_env import DatasetEnv
from imwm_agents.data.episode_ids import compute_episode_ids
from imwm_agents.model_card import format_model_card
from imwm_agents.models import ActionStatistics, LeWMConfig, ModelConfig, Networks, WorldModel
from imwm_agents.models.config import DATA_DEPENDENT_FIELDS
from imwm_agents.models.networks import infer_model_config
from imwm_agents.plan import Plan, PlanBatch
from imwm_agents.planning.config import PlannerConfig
from imwm_agents.planning.gate import Gate
from imwm_agents.policy import IMWMPolicy
from imwm_agents.sb3_arguments import parse_step_count, validate_custom_objects, validate_saved_attributes
from imwm_agents.training import distributed
from imwm_agents.training.action_validation import validate_actions
from imwm_agents.training.config import TASK_DEFAULTS, TrainingConfig, get_default_step_count
from imwm_agents.training.preparation import compute_action_statistics, prepare_demonstrations, resolve_model_config
from imwm_agents.training.trainer import Trainer
from imwm_agents.utils.devices import resolve_device
from imwm_agents.utils.env_identity import EnvIdentity, identify_env
from imwm_agents.utils.files import PathLike, PathOrBuffer, expand_path
from imwm_envs.spaces import FRAME_KEY, PROPRIO_KEY

if TYPE_CHECKING:
    from imwm_agents.evaluation.results import Result

DEFAULT_TRAINING_CONFIG = TrainingConfig()


class IMWMAgent(BaseAlgorithm):
    """Reaches a goal image by planning with a world model and an intuition model.

    :param env: a pixel goal task. It supplies the spaces; training never steps it. None takes them from `demos`.
    :param demos: anything that `open_demonstrations` reads. An unaltered built-in task can collect its own.
    :param observation_keys: the inputs, of which "observation" is the first camera. By default that alone; or, if
        `env` is None, every camera of `demos` and the robot's own state.
    :param world_model: a `LeWM` or any other `WorldModel`, which stays frozen; or a `LeWMConfig`, to train a LeWM.
        By default the agent trains the compact model.
    :param action_statistics: the mean and std that a frozen model was trained with. By default the model's own,
        or else those of `demos`.
    :param planner: "paper", "fast", "world-model", or a `PlannerConfig`.
    :param model: the sizes of the networks. By default they follow from the sizes of the inputs and the actions.
    :param training: the hyperparameters of `learn`.
    :param seed: determines the collected data, the training and the planner's noise. None means 0.
    """

    policy: IMWMPolicy

    def __init__(
        self,
        env: GymEnv | str | None,
        demos: Any = None,
        *,
        observation_keys: Sequence[str] | None = None,
        world_model: WorldModel | LeWMConfig | None = None,
        action_statistics: tuple[Any, Any] | None = None,
        planner: str | PlannerConfig = "paper",
        model: ModelConfig | None = None,
        training: TrainingConfig = DEFAULT_TRAINING_CONFIG,
        tensorboard_log: PathLike | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _policy: IMWMPolicy | None = None,
    ) -> None:
        if not isinstance(training, TrainingConfig):
            raise ValueError(f"training must be a TrainingConfig, got {training!r}.")
        dataset_metadata = None
        if env is None and demos is not None:
            with open_demonstrations(demos) as dataset:
                dataset_metadata = AgentMetadata(dataset.task, dataset.visuals, cameras=dataset.cameras)
                if observation_keys is None and world_model is None:
                    observation_keys = (FRAME_KEY, *dataset.default_keys)
                env = DatasetEnv(dataset)
        super().__init__(
            IMWMPolicy,
            env,
            learning_rate=0.0,  # each stage's is in `training`
            policy_kwargs={
                "model": model,
                "planner": planner,
                "world_model": world_model,
                "observation_keys": (FRAME_KEY,) if observation_keys is None else observation_keys,
            },
            tensorboard_log=None if tensorboard_log is None else str(expand_path(tensorboard_log)),
            verbose=verbose,
            device=resolve_device(device),
            support_multi_env=True,
            seed=seed or 0,
        )
        self.demos = demos
        self.training_config = training
        if _policy is not None:
            self.policy = _policy
            self.observation_space = _policy.observation_space
            self.action_space = _policy.action_space
            return
        if self.env is None:
            raise ValueError("env or demos is required for a new agent, got None. IMWMAgent.load() needs neither.")
        self._setup_model()
        identity = identify_env(self.env)
        self.policy.metadata = dataset_metadata or AgentMetadata(
            identity.task, identity.visuals, cameras=identity.cameras
        )
        if world_model is not None and not isinstance(world_model, LeWMConfig):
            self._attach_world_model(world_model, action_statistics)
        elif action_statistics is not None:
            raise ValueError(
                f"action_statistics requires a frozen world_model, got {world_model}. "
                "A model that learn() trains takes them from demos."
            )

    def _setup_model(self) -> None:
        policy = IMWMPolicy(self.observation_space, self.action_space, seed=self.seed or 0, **self.policy_kwargs)
        self.policy = policy.to(self.device)

    def _attach_world_model(self, model: WorldModel, statistics: tuple[Any, Any] | None) -> None:
        self._validate_source("world model", getattr(model, "task", None), getattr(model, "visuals", None))
        normalizer = self.policy.networks.action_normalizer
        if statistics is None:
            statistics = getattr(model, "action_statistics", None)
        if statistics is None:
            if self.demos is None:
                raise ValueError(
                    "world_model lacks the action statistics that it was trained with. Pass its training data as "
                    "demos=, or action_statistics=(mean, std); or load a released LeWM with released=TASK."
                )
            with open_demonstrations(self.demos) as demos:
                validate_actions(demos.actions, *normalizer.bounds.cpu().numpy())
                statistics = compute_action_statistics(demos)
        normalizer.set_statistics(ActionStatistics(*statistics))
        if self.demos is None:  # the agent may plan without any training
            self.policy.compile_planner()

    def _validate_source(self, source: str, task: str | None, visuals: str | None) -> None:
        """Raise `ValueError` if `source` is of another built-in task than the agent or its wrapped environment."""
        self.policy.validate_task(source, task, visuals)
        base_tasks = self._identify_env().base_tasks
        if task is not None and base_tasks and task not in base_tasks:
            raise ValueError(f"The task of env is {min(base_tasks)!r}, but that of the {source} is {task!r}.")

    def _identify_env(self) -> EnvIdentity:
        assert self.env is not None
        return identify_env(self.env)

    @property
    def task(self) -> str | None:
        """The built-in task that the agent is for, if any."""
        return self.policy.metadata.task

    @property
    def observation_keys(self) -> tuple[str, ...]:
        """The inputs that every observation must have."""
        return self.policy.observation_keys

    @property
    def world_model(self) -> WorldModel:
        return self.policy.networks.world_model

    @property
    def gate(self) -> Gate | None:
        """`r_inv`, `r_lag` and `recipe`. None until training has finished."""
        return self.policy.gate

    def compute_plan(self, observation: Any) -> Plan | PlanBatch:
        """The whole plan for one observation or a batch; see `IMWMPolicy.compute_plan`."""
        return self.policy.compute_plan(observation)

    def calibrate(self, observation: Any) -> Gate:
        """Measure the gate on the first observations of a batch of episodes; see `IMWMPolicy.calibrate`."""
        return self.policy.calibrate(observation)

    def reset(self) -> None:
        """Start a new episode for `predict` calls that pass no `state`."""
        self.policy.reset()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed this agent and its environment, and no global generator."""
        if seed is not None:
            self.policy.seed = seed
            self.seed = seed
            self.action_space.seed(seed)
            if self.env is not None:
                self.env.seed(seed)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Replace the environment. Its image size, render style, extra keys and `num_envs` may differ.

        Its action bounds may be wider.
        """
        env = self._wrap_env(env, self.verbose)
        identity = identify_env(env)
        for base_task in sorted(identity.base_tasks):
            self.policy.validate_task("environment", base_task, visuals=None)
            self.policy.metadata.validate_cameras("environment", base_task, identity.cameras)
        self.policy.validate_observation_space(env.observation_space)
        self.n_envs = env.num_envs
        self.observation_space = env.observation_space
        if _contains_box(env.action_space, self.policy.action_space):
            self.action_space = env.action_space  # the policy keeps its own bounds, which may be a dataset's
        super().set_env(env, force_reset)

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str = "IMWM",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        workspace: PathLike | None = None,
    ) -> Self:
        """Run every training stage, from the current weights.

        :param total_timesteps: gradient steps over all stages. None means the task's default.
        :param callback: receives `on_training_start`, `on_step` after each gradient step, and `on_training_end`.
        :param log_interval: gradient steps between log entries. With None, nothing is logged.
        :param workspace: a directory for collected episodes and checkpoints, from which an equal call resumes.
        """
        step_count = parse_step_count("total_timesteps", total_timesteps)
        log_interval = parse_step_count("log_interval", log_interval)
        if self.env is None:
            raise ValueError("learn() requires an environment, got env=None. Pass one to load(), or call set_env().")
        directory = expand_path(workspace) if workspace else None
        networks = self.policy.networks
        with ExitStack() as stack:
            stack.enter_context(distributed.init_process_group(self.device))
            demos = stack.enter_context(self._open_demonstrations(step_count, progress_bar, directory))
            self._validate_source("demonstrations", demos.task, demos.visuals)
            self.policy.metadata.validate_cameras("demonstrations", demos.task, demos.cameras)
            resampled = stack.enter_context(prepare_demonstrations(demos, networks, progress_bar, directory))
            if networks.fusion is not None:
                networks = self._set_model_config(resolve_model_config(networks, resampled))
            step_count = step_count or get_default_step_count(self.task, resampled.frames.shape[0])
            trainer = Trainer(networks, resampled, self.training_config, step_count, self.policy.seed, directory)
            total_timesteps, callback = self._setup_learn(step_count, callback, reset_num_timesteps, tb_log_name)
            self.num_timesteps += trainer.completed_step_count
            record = self._record_training(trainer, demos)
            callback.on_training_start(locals(), globals())
            self._run_trainer(trainer, record, callback, log_interval, progress_bar)
            callback.on_training_end()
        self.policy.compile_planner()
        return self

    def _set_model_config(self, config: ModelConfig) -> Networks:
        """Replace the networks by untrained ones, unless the fields that the data determines leave them as they are."""
        networks = self.policy.networks
        if any(bool(getattr(config, name)) != bool(getattr(networks.config, name)) for name in DATA_DEPENDENT_FIELDS):
            networks = self.policy.networks = networks.rebuild(config, self.policy.seed)
            self.reset()
        networks.config = self.policy_kwargs["model"] = config
        return networks

    def _open_demonstrations(
        self, step_count: int | None, progress_bar: bool, workspace: Path | None
    ) -> AbstractContextManager[Demonstrations]:
        """Open `demos`, or else collect as many of the task's own as a run of `step_count` steps needs."""
        if self.demos is not None:
            return open_demonstrations(self.demos, self.policy.metadata.image_key)
        task, visuals, _, cameras = self._identify_env()
        if task is None or visuals is None:
            raise ValueError(
                "demos is required, got None: env is not a built-in task, or has a wrapper or subclass that may alter "
                "its images, actions or dynamics. Record it with collect(env, path, episodes, policy=...), then pass "
                "demos=path or set agent.demos."
            )
        self.policy.validate_task("environment", task, visuals)
        defaults = TASK_DEFAULTS[task]
        return collect_temporarily(
            task,
            defaults.get_episode_count(step_count or defaults.steps),
            visuals=visuals,
            cameras=cameras,
            proprio=PROPRIO_KEY in self.policy.observation_keys,
            stride=self.policy.networks.config.block_length,
            seed=self.policy.seed,
            progress_bar=progress_bar,
            workspace=workspace,
        )

    def _record_training(self, trainer: Trainer, demos: Demonstrations) -> TrainingRecord:
        record = TrainingRecord(
            steps=trainer.stage_step_counts,
            steps_done=trainer.completed_step_count,
            episodes=len(demos),
            seed=self.policy.seed,
            imwm=version("imwm"),
            config=asdict(self.training_config),
        )
        self.policy.metadata.training.append(record)
        self.policy.metadata.image_key = None if demos.frame_name == FRAME_KEY else demos.frame_name
        training_indices, _ = demos.split_episodes()
        self.policy.metadata.add_training_episodes(compute_episode_ids(demos, training_indices).ravel())
        return record

    def _run_trainer(
        self,
        trainer: Trainer,
        record: TrainingRecord,
        callback: BaseCallback,
        log_interval: int | None,
        progress_bar: bool,
    ) -> None:
        progress = Progress()
        task_id = progress.add_task("Training", total=sum(record.steps.values()), completed=record.steps_done)

        def on_step(is_logged: bool) -> bool:
            record.steps_done = trainer.completed_step_count
            record.selected_steps = trainer.selector.selected_steps
            progress.advance(task_id)
            self.num_timesteps += 1
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self.reset()  # any stored plan was made with other weights
            if is_logged:
                self.dump_logs()
            return callback.on_step()

        with progress if progress_bar else nullcontext():
            trainer.train(self.logger, log_interval, on_step)

    def dump_logs(self) -> None:
        if (gate := self.gate) is not None:
            self.logger.record("gate/r_inv", gate.r_inv)
            self.logger.record("gate/r_lag", gate.r_lag)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def save(
        self, path: PathOrBuffer, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write one zip, atomically. ".zip" is appended if `path` lacks it.

        :param exclude: attributes to omit. The file's contents are fixed, so naming one that it stores is an error.
        :param include: attributes to add. Naming one that the file does not store is an error.
        """
        validate_saved_attributes(self, exclude, include)
        self.policy.save(path)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        results: Sequence[Result] = (),
        private: bool = True,
        commit_message: str = "Upload the agent",
        token: str | None = None,
    ) -> str:
        """Commit the agent and a model card to "user/name" on the Hugging Face Hub. Returns the commit's `hf://` id.

        :param results: evaluations of the present weights, for the card.
        :param private: applies only to a repository that this call creates.
        :param token: None uses that of `hf auth login`.
        """
        repo_id = parse_repo_id(repo_id)
        card = format_model_card(self.policy, repo_id, results)
        return upload_agent(repo_id, self.policy.get_checkpoint(), card, private, commit_message, token)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Copy the weights from `get_parameters()`, a saved agent or a pretrained one, with their type of encoder."""
        if isinstance(load_path_or_dict, dict):
            self._match_architecture(load_path_or_dict.get("policy", {}))
            super().set_parameters(load_path_or_dict, exact_match, device)
        else:
            policy = IMWMPolicy.load(load_path_or_dict, device, planner=PlannerConfig(compiled=False))
            self.policy.validate_task("saved agent", policy.metadata.task, policy.metadata.visuals)
            self.policy.metadata.validate_cameras("saved agent", policy.metadata.task, policy.metadata.cameras)
            if policy.observation_keys != self.observation_keys:
                raise ValueError(
                    f"The saved agent must have the inputs {self.observation_keys}, got {policy.observation_keys}."
                )
            parameters: dict[str, Any] = {"policy": policy.state_dict()}
            self._match_architecture(parameters["policy"])
            super().set_parameters(parameters, exact_match, device)
            # The history belongs to the weights: evaluation must reject the episodes that they were trained on.
            self.policy.metadata.training = policy.metadata.training
            self.policy.metadata.training_episode_ids = policy.metadata.training_episode_ids
        self.reset()
        self.policy.compile_planner()

    def _match_architecture(self, tensors: dict[str, Any]) -> None:
        config = infer_model_config(self.policy.networks, {name.removeprefix("networks.") for name in tensors})
        self.policy.networks.set_encoder_type(config.robust_encoder)
        self._set_model_config(config)

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: PathOrBuffer,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        planner: str | PlannerConfig = "paper",
        seed: int | None = None,
        world_model: WorldModel | None = None,
        revision: str | None = None,
        training: TrainingConfig | None = None,
        tensorboard_log: PathLike | None = None,
        verbose: int = 0,
    ) -> Self:
        """Load a pretrained agent ("tworoom", "reacher", "pusht", "cube"), a saved one, or "hf://user/name".

        Nothing is unpickled.

        :param custom_objects: replacements for "seed", "verbose" and "tensorboard_log". The stored spaces and sizes
            cannot be replaced. Any other key is not in the file, and gives a warning.
        :param seed: None keeps the saved seed.
        :param world_model: for an agent that was built on a custom class, which its file does not store.
        :param revision: the branch, tag or commit of an `hf://` id.
        :param training: the hyperparameters of a further `learn`. None keeps those of the last one.
        """
        if print_system_info:
            get_system_info()
        replacements = dict(custom_objects or {})
        saved_seed = replacements.pop("seed", None)
        saved_verbose = replacements.pop("verbose", 0)
        saved_log = replacements.pop("tensorboard_log", None)
        seed = saved_seed if seed is None else seed
        policy = IMWMPolicy.load(path, device, planner=planner, seed=seed, world_model=world_model, revision=revision)
        agent = cls(
            None,
            observation_keys=policy.observation_keys,
            planner=planner,
            model=policy.networks.config,
            training=training or _get_training_config(path, policy.metadata),
            tensorboard_log=tensorboard_log or saved_log,
            verbose=verbose or saved_verbose,
            seed=policy.seed,
            device=device,
            _policy=policy,
        )
        agent.num_timesteps = sum(record.steps_done for record in policy.metadata.training)
        if env is not None:
            agent.set_env(env, force_reset)
        validate_custom_objects(agent, replacements, policy.image_shape)
        return agent


def _contains_box(space: gym.Space, box: gym.spaces.Box) -> bool:
    has_same_shape = isinstance(space, gym.spaces.Box) and space.shape == box.shape
    return has_same_shape and space.contains(box.low) and space.contains(box.high)


def _get_training_config(path: PathOrBuffer, metadata: AgentMetadata) -> TrainingConfig:
    """The config of the last `learn`, or the default if the file records none."""
    fields = metadata.training[-1].config if metadata.training else None
    try:
        return TrainingConfig(**(fields or {}))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} has an invalid training config ({error}). Pass training=TrainingConfig().") from error
