"""The decoder and the auxiliary heads through which the keypoint encoder is trained."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.encoders.base import STRIDE, make_grid_coordinates
from imwm_agents.models.encoders.keypoint import PIXEL_SCALE
from imwm_agents.models.layers import MLP

CHANNEL_COUNT = 32
HEATMAP_STD = 0.06


class EncoderHeads(nn.Module):
    """The decoder and the two auxiliary dynamics heads that train a `KeypointEncoder`. The search never runs them."""

    def __init__(self, working_shape: tuple[int, int, int], keypoint_count: int, block_size: int) -> None:
        super().__init__()
        self._grid_shape = (working_shape[0] // STRIDE, working_shape[1] // STRIDE)
        self.decoder = nn.Sequential(
            nn.Conv2d(keypoint_count, CHANNEL_COUNT, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(CHANNEL_COUNT, 4 * (working_shape[2] + 1), 1),
            nn.PixelShuffle(2),
        )
        self.inverse_dynamics = MLP(4 * keypoint_count, block_size, width=64, depth=2)
        self.forward_dynamics = MLP(2 * keypoint_count + block_size, 2 * keypoint_count, width=64, depth=2)

    def decode_objects(self, keypoints: Tensor) -> tuple[Tensor, Tensor]:
        """The half-size opacity and colors of the objects, from only a Gaussian heatmap at each keypoint.

        With an opacity, no keypoint is spent on the background that an object hides.
        """
        vertical = _render_gaussians(keypoints[..., 0], self._grid_shape[0])
        horizontal = _render_gaussians(keypoints[..., 1], self._grid_shape[1])
        heatmaps = (vertical[..., :, None] * horizontal[..., None, :]).contiguous(memory_format=torch.channels_last)
        outputs = 2 * self.decoder(heatmaps).float()
        return (outputs[:, -1:] - 2).sigmoid(), outputs[:, :-1] + 2

    def decode_image(self, keypoints: Tensor, backgrounds: Tensor) -> Tensor:
        """Blurred, half-size uint8 images of the objects over uint8 `backgrounds` (B or 1, height, width, channels)."""
        opacity, colors = self.decode_objects(keypoints)
        images = PIXEL_SCALE * downsample_images(backgrounds).lerp(colors, opacity)
        return images.clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous()


def downsample_images(images: Tensor) -> Tensor:
    """uint8 (B, height, width, channels) to the layout, the size and the unit of the decoder's colors."""
    return F.avg_pool2d(images.permute(0, 3, 1, 2) / PIXEL_SCALE, 2)


def _render_gaussians(centers: Tensor, size: int) -> Tensor:
    return torch.exp(-0.5 * ((make_grid_coordinates(size, centers.device) - centers[..., None]) / HEATMAP_STD) ** 2)
