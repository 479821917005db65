"""Cube's portable renderer: convex geoms, rasterized far to near, through the benchmark's camera or a wrist camera."""

import itertools

import mujoco
import numpy as np

from imwm_envs.rendering.canvas import Canvas, Color, make_rectangle
from imwm_envs.rendering.pinhole import PinholeCamera

SKY_COLOR = (20, 24, 33)
FLOOR_TILE_COLORS = ((27, 36, 51), (38, 46, 64))
CUBE_COLOR = np.array([245, 66, 84])
LIGHT_DIRECTION = np.array([0.45, 0.2, 0.87])
# The benchmark's gray and blue arm and purple gripper. Adjacent bodies differ in shade, since no edges are rendered.
BODY_COLORS = {
    "shoulder_link": (104, 120, 150),
    "upper_arm_link": (150, 150, 150),
    "forearm_link": (185, 185, 185),
    "wrist_1_link": (128, 154, 204),
    "wrist_2_link": (96, 104, 120),
    "wrist_3_link": (170, 170, 170),
    "base_mount": (112, 52, 150),
    "base": (140, 64, 188),
    "driver": (118, 118, 118),
    "coupler": (120, 55, 162),
    "spring_link": (104, 48, 140),
    "follower": (156, 71, 209),
    "pad": (186, 110, 235),
}
CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
POINTS_PER_GEOM = 96
VISUAL_GROUP = 2
COLLISION_GROUP = 3
FLOOR_TILE_INDICES = tuple(itertools.product(range(-2, 2), repeat=2))
FLOOR_TILES = np.array(
    [
        np.column_stack([make_rectangle(column, row, column + 1, row + 1) / 2, np.zeros(4)])
        for column, row in FLOOR_TILE_INDICES
    ]
)

# The wrist camera's pose in the frame of WRIST_BODY, whose fingers point along z and open along y.
WRIST_BODY = "ur5e/robotiq/base"
WRIST_POSITION = np.array([0.08, 0, 0.06])
WRIST_TILT = np.radians(22)  # from the z axis toward the fingers, which are at the bottom of the image
WRIST_ROTATION = np.array(
    [[0, np.cos(WRIST_TILT), np.sin(WRIST_TILT)], [1, 0, 0], [0, np.sin(WRIST_TILT), -np.cos(WRIST_TILT)]]
)
WRIST_FIELD_OF_VIEW = 100  # in degrees


class CubeRenderer:
    """The arm is rendered from its collision capsules, and the gripper from the outlines of its meshes."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        camera = model.camera("front_pixels")
        self._camera_position = data.cam_xpos[camera.id].copy()
        focal_length = 0.5 / np.tan(np.radians(camera.fovy[0]) / 2)
        self._projection = data.cam_xmat[camera.id].reshape(3, 3) * [focal_length, -focal_length, -1]
        self._wrist_body_id = model.body(WRIST_BODY).id
        self._cube_id = model.geom("object_0").id
        self._cube_corners = CORNERS * model.geom_size[self._cube_id]

        geom_ids = []
        points = []
        self._colors = []
        for geom in map(model.geom, range(model.ngeom)):
            body_name = model.body(geom.bodyid[0]).name
            color = BODY_COLORS.get(body_name.split("/")[-1].removeprefix("left_").removeprefix("right_"))
            rendered_group = VISUAL_GROUP if "robotiq" in body_name else COLLISION_GROUP
            if color and geom.group[0] == rendered_group:
                geom_ids.append(geom.id)
                self._colors.append(color)
                points.append(_compute_outline(model, geom.id))
        self._geom_ids = np.array(geom_ids)
        self._points = np.array(points)
        self._backgrounds: dict[int, Canvas] = {}
        self._skies: dict[int, Canvas] = {}

    def render_state(self, data: mujoco.MjData, size: int) -> np.ndarray:
        if size not in self._backgrounds:
            self._backgrounds[size] = self._render_background(size)
        canvas = self._backgrounds[size].copy()
        centers = data.geom_xpos[self._geom_ids]
        outlines = self._project_points(self._transform_points(data))
        # The geoms stand upright, so distance along the floor orders them better than depth does.
        offsets = np.vstack([centers, data.geom_xpos[self._cube_id]]) - self._camera_position
        distances = np.linalg.norm(offsets * [1, 1, 0.5], axis=1)
        for index in np.argsort(-distances):
            if index == len(centers):
                self._render_cube(canvas, data)
            else:
                canvas.fill(outlines[index], self._colors[index])
        return canvas.to_image()

    def render_wrist_view(self, data: mujoco.MjData, size: int) -> np.ndarray:
        if size not in self._skies:
            self._skies[size] = Canvas(size, SKY_COLOR)
        canvas = self._skies[size].copy()
        gripper_rotation = data.xmat[self._wrist_body_id].reshape(3, 3)
        position = data.xpos[self._wrist_body_id] + gripper_rotation @ WRIST_POSITION
        camera = PinholeCamera(position, gripper_rotation @ WRIST_ROTATION, WRIST_FIELD_OF_VIEW)
        for index, outline in camera.project_shapes(FLOOR_TILES).items():
            canvas.fill(outline, _get_tile_color(index))

        points = self._transform_points(data)
        outlines = camera.project_shapes(points)
        distances = np.linalg.norm(data.geom_xpos[self._geom_ids] - position, axis=1)
        for index in sorted(outlines, key=lambda index: -distances[index]):
            canvas.fill(outlines[index], self._colors[index])

        # The cube may lie between the fingers, below them or beside them, which distances do not tell apart.
        faces, colors = self._get_cube_faces(data, position)
        if face_outlines := camera.project_shapes(faces):
            without_cube = canvas.copy()
            cube_rotation = data.geom_xmat[self._cube_id].reshape(3, 3)
            # From this near, both faces on an axis may point away from the camera.
            is_facing = np.abs((position - data.geom_xpos[self._cube_id]) @ cube_rotation) > self._cube_corners[-1]
            for axis, outline in face_outlines.items():
                if is_facing[axis]:
                    canvas.fill(outline, colors[axis])
            axes = np.hstack([gripper_rotation, cube_rotation]).T
            is_occluding = _find_occluders(points, self._transform_cube_corners(data), position, axes)
            canvas.paste(without_cube, [outline for index, outline in outlines.items() if is_occluding[index]])
        return canvas.to_image()

    def _transform_points(self, data: mujoco.MjData) -> np.ndarray:
        """Return the points of the robot's geoms in the world frame, as (geoms, points, 3)."""
        rotations = data.geom_xmat[self._geom_ids].reshape(-1, 3, 3)
        return data.geom_xpos[self._geom_ids][:, None] + self._points @ rotations.mT

    def _transform_cube_corners(self, data: mujoco.MjData) -> np.ndarray:
        return data.geom_xpos[self._cube_id] + self._cube_corners @ data.geom_xmat[self._cube_id].reshape(3, 3).T

    def _get_cube_faces(self, data: mujoco.MjData, camera_position: np.ndarray) -> tuple[np.ndarray, list[Color]]:
        """Return the corners, as (3, 4, 3), and the colors of the face nearest to the camera on each axis."""
        rotation = data.geom_xmat[self._cube_id].reshape(3, 3)
        corners = self._transform_cube_corners(data)
        local_position = (camera_position - data.geom_xpos[self._cube_id]) @ rotation
        faces = []
        colors: list[Color] = []
        for axis, sign in enumerate(np.sign(local_position)):
            brightness = 0.6 + 0.4 * max(sign * rotation[:, axis] @ LIGHT_DIRECTION, 0)
            faces.append(corners[CORNERS[:, axis] == (sign or 1)])
            colors.append((CUBE_COLOR * brightness).tolist())
        return np.array(faces), colors

    def _render_cube(self, canvas: Canvas, data: mujoco.MjData) -> None:
        faces, colors = self._get_cube_faces(data, self._camera_position)
        for outline, color in zip(self._project_points(faces), colors, strict=True):
            canvas.fill(outline, color)

    def _render_background(self, size: int) -> Canvas:
        canvas = Canvas(size, SKY_COLOR)
        for index, tile in enumerate(FLOOR_TILES):
            canvas.fill(self._project_points(tile), _get_tile_color(index))
        return canvas

    def _project_points(self, points: np.ndarray) -> np.ndarray:
        camera_points = (points - self._camera_position) @ self._projection
        return 0.5 + camera_points[..., :2] / np.maximum(camera_points[..., 2:], 0.05)


def _get_tile_color(tile_index: int) -> Color:
    return FLOOR_TILE_COLORS[sum(FLOOR_TILE_INDICES[tile_index]) % 2]


def _find_occluders(
    shapes: np.ndarray, target: np.ndarray, camera_position: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Return whether each convex shape is on the camera's side of the plane that best separates it from `target`.

    :param shapes: (shapes, points, 3).
    :param target: (points, 3).
    :param axes: (axes, 3) unit normals of the candidate planes.
    """
    normals = np.vstack([axes, -axes])
    shape_minima = (normals @ shapes.mT).min(axis=2)
    target_maxima = (normals @ target.T).max(axis=1)
    best_normals = (shape_minima - target_maxima).argmax(axis=1)
    return (normals @ camera_position > target_maxima)[best_normals]


def _compute_outline(model: mujoco.MjModel, geom_id: int) -> np.ndarray:
    """Return the geom's farthest points, in its own frame, along directions spread evenly over the sphere."""
    index = np.arange(POINTS_PER_GEOM)
    height = 1 - (2 * index + 1) / POINTS_PER_GEOM
    azimuth = index * np.pi * (3 - np.sqrt(5))
    radial_directions = np.column_stack([np.cos(azimuth), np.sin(azimuth), np.zeros_like(azimuth)])
    directions = radial_directions * np.sqrt(1 - height**2)[:, None] + np.outer(height, [0, 0, 1])
    if model.geom_type[geom_id] == mujoco.mjtGeom.mjGEOM_MESH:
        mesh = model.mesh(model.geom_dataid[geom_id])
        vertices = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
        return vertices[np.argmax(directions @ vertices.T, axis=1)]
    radius, half_length, _ = model.geom_size[geom_id]
    rim = directions if model.geom_type[geom_id] == mujoco.mjtGeom.mjGEOM_CAPSULE else radial_directions
    return radius * rim + np.outer(np.sign(height), [0, 0, half_length])
