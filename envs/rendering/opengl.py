"""MuJoCo's OpenGL renderer, for the reference visuals of Reacher and Cube."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco
import numpy as np

from imwm_envs.rendering.triton_import import import_triton
from imwm_envs.simulator import RENDER_SIZE

INSTALL_HINT = (
    "On Debian or Ubuntu, run `apt install libegl1 libgl1 libgl1-mesa-dri`; or install libosmesa6 and set "
    "MUJOCO_GL=osmesa. visuals='portable' needs neither."
)

_opengl_process_id: int | None = None  # of the process that started OpenGL; a forked child inherits it


@contextmanager
def preserve_egl_context() -> Iterator[None]:
    """Restore the current EGL context on exit, because dm_control assumes that its own stays current."""
    egl: Any = sys.modules.get("OpenGL.EGL")
    previous_context = None if egl is None else egl.eglGetCurrentContext()
    if not previous_context:
        yield
        return
    display = egl.eglGetCurrentDisplay()
    draw_surface = egl.eglGetCurrentSurface(egl.EGL_DRAW)
    read_surface = egl.eglGetCurrentSurface(egl.EGL_READ)
    try:
        yield
    finally:
        egl.eglMakeCurrent(display, draw_surface, read_surface, previous_context)


class Camera:
    """An offscreen camera. `mujoco.Renderer` fixes its backend at import, and by default requires a display.

    :param model: a copy of the model, since the camera modifies it.
    :param name: the name of one of the model's cameras.
    """

    @preserve_egl_context()
    def __init__(self, model: mujoco.MjModel, name: str) -> None:
        _claim_opengl()
        model.vis.global_.offwidth = model.vis.global_.offheight = RENDER_SIZE
        self._model = model
        self._data = mujoco.MjData(model)
        self._scene = mujoco.MjvScene(model, maxgeom=1000)
        self._options = mujoco.MjvOption()
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._camera.fixedcamid = model.camera(name).id
        try:
            self._context = _create_context()
            self._context.make_current()
            self._renderer = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        except Exception as error:  # each backend fails in its own way
            raise OSError(f"visuals='reference' could not start OpenGL ({error!r}). {INSTALL_HINT}") from error
        # Handlers run in reverse order, so this one runs before the backend shuts down.
        atexit.register(_free_context, self._context, self._renderer)

    @preserve_egl_context()
    def render_state(self, qpos: np.ndarray, size: int) -> np.ndarray:
        _claim_opengl()
        self._data.qpos = qpos
        mujoco.mj_fwdPosition(self._model, self._data)
        categories = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, self._options, None, self._camera, categories, self._scene)
        image = np.empty((size, size, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, size, size)
        self._context.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._renderer)
        mujoco.mjr_render(viewport, self._scene, self._renderer)
        mujoco.mjr_readPixels(image, None, viewport, self._renderer)
        return image[::-1].copy()


def _claim_opengl() -> None:
    """Record that this process uses OpenGL, or raise OSError if it was forked from one that did."""
    global _opengl_process_id
    # A forked child has the driver's state without its threads, so its first render would wait forever.
    if _opengl_process_id not in (None, os.getpid()):
        raise OSError(
            "visuals='reference' cannot render in a process that was forked after its parent had started OpenGL. "
            "Use the start method 'forkserver' or 'spawn' instead of 'fork', or create the workers before rendering."
        )
    _opengl_process_id = os.getpid()


def _create_context() -> Any:
    import_triton()
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        from mujoco.egl import GLContext

        return GLContext(RENDER_SIZE, RENDER_SIZE)
    return mujoco.GLContext(RENDER_SIZE, RENDER_SIZE)


def _free_context(context: Any, renderer: mujoco.MjrContext) -> None:
    try:
        context.make_current()  # otherwise another context's textures would be deleted
    except Exception:  # each backend fails in its own way
        # dm_control shares the EGL display, and its exit handler runs first if it was imported after this camera was
        # created. Terminating the display has already freed the context.
        return
    renderer.free()
    context.free()
