"""A robot whose actions are joint targets, with two cameras and a scene that differs between episodes."""

from dataclasses import replace

import numpy as np
from helpers import TINY_MODEL

from imwm_agents import IMWMAgent
from imwm_agents.data import Demonstrations
from imwm_agents.planning.config import PLANNERS
from imwm_envs.spaces import get_goal_key

# The second joint never moves, and the others' scales differ by a factor of 1,000.
LOW = np.array([-1, 7, 0], np.float32)
HIGH = np.array([1, 7, 2000], np.float32)
RANGE = np.array([2, 1, 2000], np.float32)
KEYS = ("observation", "side.camera", "robot.joints")
ROBOT_MODEL = replace(TINY_MODEL, resolution=16, num_keypoints=3)
EAGER_FAST = replace(PLANNERS["fast"], compiled=False)


class JointRobot:
    def __init__(self, rng):
        self.joints = rng.uniform(LOW, HIGH).astype(np.float32)
        self._background = rng.uniform(0, 100, 3)

    def step(self, action):
        self.joints = self.joints + np.float32(0.5) * (action - self.joints)

    def observe(self, joints=None):
        joints = self.joints if joints is None else joints
        vertical, _, horizontal = np.exp(
            -(((np.linspace(-0.1, 1.1, 16) - ((joints - LOW) / RANGE)[:, None]) / 0.12) ** 2)
        )
        image = self._background + 150 * np.outer(vertical, horizontal)[..., None]
        return dict(zip(KEYS, (image.astype(np.uint8), image[:8, :, :1].astype(np.uint8), joints), strict=True))

    def observe_goal(self, joints, keys=KEYS):
        return {get_goal_key(key): value for key, value in self.observe(joints).items() if key in keys}


def record_episodes(episode_count, step_count=60, seed=0):
    """Episodes with one row per step of each input and of "action". The targets move between random waypoints."""
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(episode_count):
        robot = JointRobot(rng)
        waypoints = np.vstack([robot.joints, rng.uniform(LOW, HIGH, (step_count // 25 + 1, 3))])
        times = (np.arange(step_count) / 25, np.arange(len(waypoints)))
        actions = np.column_stack([np.interp(*times, values) for values in waypoints.T]).astype(np.float32)
        rows = []
        for action in actions:
            rows.append(robot.observe() | {"action": action})
            robot.step(action)
        episodes.append({key: np.stack([row[key] for row in rows]) for key in rows[0]})
    return episodes


def make_demonstrations(episodes):
    columns = {key: np.concatenate([episode[key] for episode in episodes]) for key in KEYS}
    return Demonstrations(
        frames=columns.pop("observation"),
        actions=np.concatenate([episode["action"][:-1] for episode in episodes]),
        episode_lengths=np.array([len(episode["action"]) - 1 for episode in episodes]),
        episode_noise=np.zeros(len(episodes)),
        stride=1,
        inputs=columns,
        default_keys=KEYS[1:],
    )


def create_robot_agent(demos, **options):
    return IMWMAgent(None, demos, **{"model": ROBOT_MODEL, "planner": EAGER_FAST, "device": "cpu", **options})
