"""The OpenGL renderer in a new process: backend selection, Triton and worker processes."""

import os
from importlib.util import find_spec

import pytest
from helpers import run_python

pytestmark = pytest.mark.slow


def run_headless(program, **variables):
    removed_names = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")
    environment = {name: value for name, value in os.environ.items() if name not in removed_names}
    return run_python("-c", program, env=environment | variables)


def test_reference_visuals_render_headless_before_torch_optimizer():
    program = """
import gymnasium as gym, mujoco, torch
env = gym.make("imwm_envs:imwm/Reacher-v0", visuals="reference", render_mode="rgb_array")
print(env.reset(seed=0)[0]["observation"].std() > 5, env.render().shape)
torch.optim.Adam([torch.zeros(1)])
"""
    process = run_headless(program)
    assert (process.returncode, process.stdout, process.stderr) == (0, "True (384, 384, 3)\n", "")


@pytest.mark.skipif(find_spec("triton") is None, reason="requires Triton")
def test_import_triton_after_third_party_opengl_does_not_crash():
    program = """
import sys, mujoco, torch
from imwm_envs.rendering.triton_import import import_triton
model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
with mujoco.Renderer(model, 64, 64) as renderer:
    renderer.render()
    flags = sys.getdlopenflags()
    print("triton" in sys.modules)
    import_triton()
    print("triton" in sys.modules, sys.getdlopenflags() == flags)
    torch.optim.Adam([torch.zeros(1)])
    renderer.render()
"""
    process = run_headless(program, MUJOCO_GL="egl")
    assert (process.returncode, process.stdout) == (0, "False\nTrue True\n")


@pytest.mark.skipif(find_spec("triton") is None, reason="requires Triton")
def test_portable_cube_with_egl_does_not_crash_torch_optimizer():
    program = "import imwm_envs, torch; imwm_envs.GoalEnv('cube'); torch.optim.Adam([torch.zeros(1)])"
    assert run_headless(program, MUJOCO_GL="egl").returncode == 0


def test_reference_camera_before_dm_control_import_exits_without_errors():
    program = """
from imwm_envs import GoalEnv
for task in ("reacher", "cube"):
    env = GoalEnv(task, goal_offset=1, allow_solved_start=True, visuals="reference")
    env.reset(seed=0)
"""
    process = run_headless(program, MUJOCO_GL="egl")
    assert (process.returncode, process.stderr) == (0, "")


def test_portable_visuals_do_not_import_triton():
    program = """
import sys, imwm_envs
for task in ("reacher", "cube"):
    imwm_envs.GoalEnv(task)
print("triton" in sys.modules)
"""
    assert run_headless(program).stdout == "False\n"


def test_reference_visuals_without_opengl_name_the_packages():
    program = "import imwm_envs; imwm_envs.GoalEnv('reacher', visuals='reference').reset()"
    assert "apt install libegl1" in run_headless(program, MUJOCO_GL="disable").stderr


@pytest.mark.parametrize(
    ("start_method", "expected"),
    [(None, "equal: True"), ("spawn", "equal: True"), ("fork", "Use the start method 'forkserver' or 'spawn'")],
)
def test_async_vector_env_after_parent_render_does_not_hang(start_method, expected):
    program = f"""
import gymnasium as gym
env_id = "imwm_envs:imwm/Reacher-v0"
expected = gym.make(env_id, visuals="reference").reset(seed=0)[0]["observation"]
envs = gym.make_vec(env_id, 1, "async", vector_kwargs={{"context": {start_method!r}}}, visuals="reference")
try:
    envs.reset_async(seed=0)
    print("equal:", (envs.reset_wait(timeout=120)[0]["observation"] == expected).all())
except OSError as error:
    print(error)
finally:
    envs.close(terminate=True)
"""
    assert expected in run_headless(program).stdout
