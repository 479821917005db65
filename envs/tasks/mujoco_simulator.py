"""State and snapshots for the tasks that run on MuJoCo."""

import sys
from typing import Any

import mujoco
import numpy as np

from imwm_envs.rendering.triton_import import import_triton
from imwm_envs.simulator import Simulator

FULL_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


class MujocoSimulator(Simulator):
    """The state is qpos, then qvel. The model is shared between instances and never changed."""

    def __init__(self, model: mujoco.MjModel) -> None:
        # With MUJOCO_GL=egl or osmesa, importing MuJoCo or dm_control loads Mesa, even if nothing renders with it.
        if "OpenGL.EGL" in sys.modules or "OpenGL.osmesa" in sys.modules:
            import_triton()
        self.model = model
        self.data = mujoco.MjData(model)

    def get_state(self) -> np.ndarray:
        return np.concatenate([self.data.qpos, self.data.qvel])

    def set_state(self, state: np.ndarray) -> None:
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos = state[: self.model.nq]
        self.data.qvel = state[self.model.nq :]
        mujoco.mj_forward(self.model, self.data)

    def snapshot(self) -> Any:
        state = np.empty(mujoco.mj_stateSize(self.model, FULL_STATE))
        mujoco.mj_getState(self.model, self.data, state, FULL_STATE)
        # mj_step leaves site poses one substep stale, and OGBench's controller reads them as they are.
        return state, self.data.site_xpos.copy(), self.data.site_xmat.copy()

    def restore(self, snapshot: Any) -> None:
        mujoco.mj_resetData(self.model, self.data)
        state, self.data.site_xpos, self.data.site_xmat = snapshot
        mujoco.mj_setState(self.model, self.data, state, FULL_STATE)
