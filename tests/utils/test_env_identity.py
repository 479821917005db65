from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
from helpers import TWOROOM
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

from imwm_agents.utils.env_identity import identify_env
from imwm_envs import GoalEnv

UNALTERED = ("tworoom", "portable", {"tworoom"}, None)
ALTERED = (None, None, {"tworoom"}, None)


class RepeatAction(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class MirroringMonitor(Monitor):
    def step(self, action):
        return super().step(-action)


class ReconfiguringWrapper(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        env.unwrapped.simulator.image_size = 32


class PlainMonitor(Monitor):
    pass


class MirroredGoalEnv(GoalEnv):
    def step(self, action):
        return super().step(-action)


class MirroringVecMonitor(vec_env.VecMonitor):
    def step_async(self, actions):
        super().step_async(-actions)


def make_env(*wrappers):
    env = gym.make(TWOROOM)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def patch_step(env):
    env.step = lambda action: env.env.step(-action)
    return env


SUB_ENV_CASES = {
    "bare": (partial(GoalEnv, "tworoom"), UNALTERED),
    "registered": (make_env, UNALTERED),
    "monitored": (partial(make_env, gym.wrappers.RecordEpisodeStatistics, PlainMonitor, gym.Wrapper), UNALTERED),
    "time limit": (partial(make_env, partial(gym.wrappers.TimeLimit, max_episode_steps=9)), UNALTERED),
    "reward": (partial(make_env, partial(gym.wrappers.TransformReward, func=abs)), UNALTERED),
    "plain wrapper": (partial(make_env, RepeatAction), ALTERED),
    "inner wrapper": (partial(make_env, RepeatAction, Monitor), ALTERED),
    "action wrapper": (partial(make_env, partial(gym.wrappers.TransformAction, func=abs, action_space=None)), ALTERED),
    "wrapper subclass": (partial(make_env, MirroringMonitor), ALTERED),
    "constructor": (partial(make_env, ReconfiguringWrapper), ALTERED),
    "patched instance": (partial(make_env, Monitor, patch_step), ALTERED),
    "bare subclass": (partial(MirroredGoalEnv, "tworoom"), ALTERED),
    "wrapped subclass": (lambda: Monitor(MirroredGoalEnv("tworoom")), ALTERED),
    "other task": (partial(GoalEnv, "reacher"), (None, None, {"tworoom", "reacher"}, None)),
}


@pytest.mark.parametrize("case", SUB_ENV_CASES)
def test_identify_env_inspects_every_sub_env(case):
    make_second_env, expected = SUB_ENV_CASES[case]
    assert identify_env(vec_env.DummyVecEnv([make_env, make_second_env])) == expected


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        (vec_env.VecMonitor, UNALTERED),
        (partial(vec_env.VecNormalize, norm_obs=False), UNALTERED),
        (partial(vec_env.VecFrameStack, n_stack=2), ALTERED),
        (MirroringVecMonitor, ALTERED),
    ],
)
def test_identify_env_inspects_vec_wrappers(wrapper, expected):
    assert identify_env(vec_env.VecTransposeImage(wrapper(vec_env.DummyVecEnv([make_env])))) == expected


def test_identify_env_other_environment_has_no_task():
    assert identify_env(vec_env.DummyVecEnv([partial(gym.make, "Pendulum-v1")])) == (None, None, set(), None)


@pytest.mark.slow
@pytest.mark.parametrize(("is_altered", "expected"), [(False, UNALTERED), (True, ALTERED)])
def test_identify_env_inspects_subprocesses(is_altered, expected):
    def make_sub_env():
        class LocalWrapper(gym.Wrapper):  # pickle could not send this class to the parent
            def step(self, action):
                return self.env.step(-action)

        return Monitor(LocalWrapper(GoalEnv("tworoom")) if is_altered else GoalEnv("tworoom"))

    with closing(vec_env.SubprocVecEnv([make_sub_env])) as env:
        assert identify_env(env) == expected


def test_identify_env_reports_cameras_behind_wrappers_unless_they_differ():
    make_wrist_env = partial(GoalEnv, "cube", cameras=("wrist",))
    assert identify_env(vec_env.DummyVecEnv([make_wrist_env])) == ("cube", "portable", {"cube"}, ("wrist",))
    assert identify_env(vec_env.DummyVecEnv([lambda: RepeatAction(make_wrist_env())])).cameras == ("wrist",)
    mixed_env = vec_env.DummyVecEnv([make_wrist_env, partial(GoalEnv, "cube")])
    assert identify_env(mixed_env) == (None, None, {"cube"}, None)
