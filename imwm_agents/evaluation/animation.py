"""Animated GIFs of episodes, each beside its goal and its subgoals."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import imageio.v3 as iio
import numpy as np
import torch

from imwm_agents.evaluation.rollout import EpisodeResult
from imwm_agents.planning.state import Mode
from imwm_agents.policy import IMWMPolicy
from imwm_agents.utils.files import PathLike, atomic_write
from imwm_envs.camera.config import CameraConfig, get_camera_config
from imwm_envs.camera.episode import EpisodeCameras
from imwm_envs.registry import make_simulator
from imwm_envs.simulator import Simulator
from imwm_envs.spaces import FRAME_KEY, GOAL_KEY, PROPRIO_KEY, Observation, make_goal_observation
from imwm_envs.wrappers.image_goal_only import remove_further_goals

# In pixels.
PANEL_WIDTH = 160
CAPTION_HEIGHT = 24
PANEL_HEIGHT = CAPTION_HEIGHT + PANEL_WIDTH
MARGIN = 6

COLUMN_COUNT = 2
FRAME_MILLISECONDS = 100
LAST_FRAME_MILLISECONDS = 1500
WHITE = 255
TEXT_COLOR = (40, 40, 40)
SUCCESS_COLOR = (0, 130, 60)
FAILURE_COLOR = (200, 30, 30)


class AnimationFrame(NamedTuple):
    """One step of one episode, as captioned images."""

    observation: np.ndarray
    subgoal: np.ndarray | None
    goal: np.ndarray


def render_episode(
    policy: IMWMPolicy, outcome: EpisodeResult, camera: str | CameraConfig | None = None, image_goal_only: bool = False
) -> list[AnimationFrame]:
    """Render an episode that `policy` ran on its built-in task: one frame per step, and one of the final state.

    :param camera: the episode's `Protocol.camera`. With one, the panels show the agent's enlarged first camera.
    :param image_goal_only: the episode's `Protocol.image_goal_only`.
    """
    if policy.metadata.task is None:
        raise ValueError("policy must be for a built-in task, but its metadata.task is None.")
    simulator = make_simulator(policy.metadata.task, policy.metadata.visuals or "portable")
    observations = _render_observations(policy, simulator, outcome, camera)
    if image_goal_only:
        observations = [remove_further_goals(observation) for observation in observations]
    if camera is None:
        panels = [simulator.render_state(state, PANEL_WIDTH) for state in (*outcome.states, outcome.goal_state)]
    else:
        panels = [_resize_to_panel(observation[FRAME_KEY]) for observation in observations]
        panels.append(_resize_to_panel(observations[0][GOAL_KEY]))
    goal = _add_caption(panels[-1], "goal")
    subgoals = _render_subgoals(policy, observations) if policy.planner.subgoals else {}
    frames = []
    for step, image in enumerate(panels[:-1]):
        if step < outcome.steps:
            observation = _add_caption(image, f"step {step}")
        elif outcome.success:
            observation = _add_caption(image, f"reached at step {step}", SUCCESS_COLOR)
        else:
            observation = _add_caption(image, "not reached", FAILURE_COLOR)
        frames.append(AnimationFrame(observation, subgoals.get(step), goal))
    return frames


def write_animation(path: PathLike, episodes: Sequence[list[AnimationFrame]]) -> None:
    """Write a GIF with the episodes in a grid. An episode that has ended keeps its last frame."""
    has_subgoals = any(frame.subgoal is not None for episode in episodes for frame in episode)
    cell_width = (3 if has_subgoals else 2) * (PANEL_WIDTH + MARGIN) + MARGIN
    cell_height = PANEL_HEIGHT + MARGIN
    height = math.ceil(len(episodes) / COLUMN_COUNT) * cell_height
    width = min(len(episodes), COLUMN_COUNT) * cell_width
    images = np.full((max(map(len, episodes)), height, width, 3), WHITE, np.uint8)
    for episode_index, episode in enumerate(episodes):
        row, column = divmod(episode_index, COLUMN_COUNT)
        top = row * cell_height
        for step, image in enumerate(images):
            frame = episode[min(step, len(episode) - 1)]
            panels = list(frame) if has_subgoals else [frame.observation, frame.goal]
            for panel_index, panel in enumerate(panels):
                left = column * cell_width + MARGIN + panel_index * (PANEL_WIDTH + MARGIN)
                if panel is not None:
                    image[top : top + PANEL_HEIGHT, left : left + PANEL_WIDTH] = panel
    durations = [FRAME_MILLISECONDS] * (len(images) - 1) + [LAST_FRAME_MILLISECONDS]
    with atomic_write(path) as temporary_path:
        iio.imwrite(temporary_path, images, extension=".gif", duration=durations, loop=0)


def _render_observations(
    policy: IMWMPolicy, simulator: Simulator, outcome: EpisodeResult, camera: str | CameraConfig | None
) -> list[Observation]:
    """Return the agent's observation of each state."""
    proprio = PROPRIO_KEY in policy.observation_keys
    observe_state = partial(simulator.observe_state, cameras=policy.metadata.cameras, proprio=proprio)
    goal_inputs = observe_state(outcome.goal_state)
    observations = [make_goal_observation(observe_state(state), goal_inputs) for state in outcome.states]
    if camera is None:
        return observations
    cameras = EpisodeCameras(get_camera_config(camera), outcome.seed, observations[0])
    return [cameras.perturb_observation(observation, step) for step, observation in enumerate(observations)]


@torch.no_grad()
def _render_subgoals(policy: IMWMPolicy, observations: list[Observation]) -> dict[int, np.ndarray]:
    """Decode the subgoal of each step that has one. Replaying the observations reproduces the policy's plans."""
    planner_state = None
    panels = {}
    for step, observation in enumerate(observations[:-1]):
        _, planner_state = policy.predict(observation, planner_state, np.array([step == 0]))
        if planner_state.mode.item() == Mode.SUBGOAL:
            images = torch.tensor(observation[FRAME_KEY][None], device=policy.device)
            decoded = policy.networks.decode_image(planner_state.subgoal, images, planner_state.features)
            panels[step] = _add_caption(_resize_to_panel(decoded[0].cpu().numpy()), "decoded subgoal")
    policy.reset()
    return panels


def _resize_to_panel(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (PANEL_WIDTH, PANEL_WIDTH), interpolation=cv2.INTER_CUBIC)


def _add_caption(image: np.ndarray, text: str, color: tuple[int, int, int] = TEXT_COLOR) -> np.ndarray:
    caption = np.full((CAPTION_HEIGHT, PANEL_WIDTH, 3), WHITE, np.uint8)
    cv2.putText(caption, text, (0, CAPTION_HEIGHT - 7), cv2.FONT_HERSHEY_SIMPLEX, 0.45, color, 1, cv2.LINE_AA)
    return np.vstack([caption, image])
