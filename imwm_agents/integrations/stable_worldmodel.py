"""A policy for stable-worldmodel's `World`."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from imwm_agents.agent import IMWMAgent
from imwm_agents.policy import IMWMPolicy
from imwm_envs.spaces import FRAME_KEY, GOAL_KEY

INFO_KEYS = {FRAME_KEY: "pixels", GOAL_KEY: "goal"}
RESET_KEY = "_needs_flush"


class StableWorldModelPolicy:
    """Pass it to `World.set_policy`. Of the infos, which also hold the simulator's state, it reads only the images.

    :param agent: an agent or a policy with a single camera. Its present planner is used, and its own episodes are
        not affected.
    """

    def __init__(self, agent: IMWMAgent | IMWMPolicy) -> None:
        policy = agent.policy if isinstance(agent, IMWMAgent) else agent
        if not isinstance(policy, IMWMPolicy):
            raise ValueError(f"agent must be an IMWMAgent or an IMWMPolicy, got {type(agent).__name__}.")
        if policy.observation_keys != (FRAME_KEY,):
            raise ValueError(f"agent must read one camera alone, got the inputs {policy.observation_keys}.")
        self._policy = policy.with_planner(policy.planner, rollout=policy.rollout)
        self.reset()

    def reset(self) -> None:
        """Start new episodes. `World.evaluate` does not announce its own start, which a new goal usually reveals."""
        self._state: Any = None
        self._goals = np.empty(0)

    def set_env(self, envs: Any) -> None:
        expected_shape = self._policy.action_space.shape
        if (shape := envs.single_action_space.shape) != expected_shape:
            raise ValueError(f"The environment's actions must have the agent's shape {expected_shape}, got {shape}.")
        self.reset()

    def get_action(self, infos: MutableMapping[str, Any]) -> np.ndarray:
        """The actions (environments, *action shape), in the environment's units."""
        if missing_keys := [key for key in INFO_KEYS.values() if key not in infos]:
            raise ValueError(f"infos lacks {missing_keys}. Use a goal environment, or World.evaluate(dataset=...).")
        observation = {key: np.asarray(infos[name])[:, -1] for key, name in INFO_KEYS.items()}  # the latest frame
        goals = observation[GOAL_KEY]
        # `World` keeps this flag in its infos until a policy removes it.
        is_start = np.asarray(infos.pop(RESET_KEY, False), bool)
        state = self._state if goals.shape == self._goals.shape else None
        if state is not None:  # within an episode, `World` never changes the goal
            is_start = is_start | (goals != self._goals).reshape(len(goals), -1).any(axis=1)
            state = state._replace(step=np.where(is_start, 0, state.step))
        else:
            self._policy.reset()
        # Without `episode_start`, the policy also detects a repeated episode by its first frame.
        actions, state = self._policy.predict(observation, state)
        self._state, self._goals = state, goals.copy()
        return actions
