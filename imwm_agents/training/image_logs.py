"""Images for TensorBoard that show what an encoder detects."""

import cv2
import numpy as np
from matplotlib import colormaps
from torch import Tensor

LOGGED_IMAGE_COUNT = 8
PANEL_HEIGHT = 192
MARKER_RADIUS = 3


def render_panels(images: Tensor, keypoints: Tensor | None = None) -> np.ndarray:
    """Enlarge uint8 images (B, height, width, channels) into one RGB row, and mark `keypoints` (B, K, 2) in it."""
    size = (max(round(PANEL_HEIGHT * images.shape[2] / images.shape[1]), 1), PANEL_HEIGHT)
    rgb_images = images[..., :3] if images.shape[3] >= 3 else images[..., :1].repeat(1, 1, 1, 3)
    panels = [cv2.resize(image, size, interpolation=cv2.INTER_NEAREST) for image in rgb_images.cpu().numpy()]
    if keypoints is not None:
        colors = (255 * colormaps["turbo"](np.linspace(0, 1, keypoints.shape[1]))[:, :3]).tolist()
        centers = np.nan_to_num((keypoints.flip(2).cpu().numpy().clip(-1, 1) + 1) / 2 * size).astype(int).tolist()
        for panel, panel_centers in zip(panels, centers, strict=True):
            for center, color in zip(panel_centers, colors, strict=True):
                cv2.circle(panel, center, MARKER_RADIUS + 1, (0, 0, 0), cv2.FILLED, cv2.LINE_AA)
                cv2.circle(panel, center, MARKER_RADIUS, color, cv2.FILLED, cv2.LINE_AA)
    return np.hstack(panels)
