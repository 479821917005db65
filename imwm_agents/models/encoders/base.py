"""What the convolutional encoders share: the working size, and the grid of their heatmaps."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.config import ModelConfig

STRIDE = 4


class GridEncoder(nn.Module):
    """An `Encoder` that resizes images to `working_shape`, and has one heatmap cell per `STRIDE` pixels."""

    cell_centers: Tensor
    """(cells, 2): y and x in [-1, 1]."""

    def __init__(self, image_shape: tuple[int, int, int], config: ModelConfig) -> None:
        super().__init__()
        zoom = config.resolution / (image_shape[0] * image_shape[1]) ** 0.5
        height, width = (STRIDE * max(2, round(side * zoom / STRIDE)) for side in image_shape[:2])
        self.working_shape = (height, width, image_shape[2])
        self.is_resizing = self.working_shape != image_shape
        self.output_size = config.feature_size
        axes = (make_grid_coordinates(side // STRIDE, torch.device("cpu")) for side in (height, width))
        self.register_buffer("cell_centers", torch.cartesian_prod(*axes), persistent=False)

    def resize_images(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) at any size to uint8 at `working_shape`."""
        if images.shape[1:] == self.working_shape:
            return images
        planes = images.permute(0, 3, 1, 2)
        if not planes.is_cpu:  # only the CPU kernel accepts uint8
            planes = planes.float()
        planes = F.interpolate(planes, self.working_shape[:2], mode="bilinear", antialias=True)
        return planes.round().byte().permute(0, 2, 3, 1).contiguous()


def make_grid_coordinates(size: int, device: torch.device) -> Tensor:
    """The centers of `size` cells that cover [-1, 1]."""
    return torch.linspace(1 / size - 1, 1 - 1 / size, size, device=device)


def make_interpolation_matrix(size: int, resolution: int, device: torch.device) -> Tensor:
    """(size, resolution): linear upsampling along one axis, which is faster than `F.interpolate` on small images."""
    positions = torch.linspace(0, resolution - 1, size, device=device)
    return (1 - (positions[:, None] - torch.arange(resolution, device=device)).abs()).clamp_min(0)
