"""The augmentation's effects on float images (B, channels, height, width) in [0, 1], each with random parameters.

Shapes are fixed and nothing is read on the host, so a CUDA graph can capture them. Lengths are in pixels of the
encoder's working size.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from imwm_agents.models.encoders.base import make_interpolation_matrix
from imwm_agents.training.backgrounds import compute_dominant_colors

MAX_SHIFT = 3.5
MAX_ROTATION = math.radians(4)
MAX_ZOOM = 0.06
GAIN_RANGE = (0.55, 1.35)
MAX_GRADIENT = 0.3
MAX_HAZE = 0.06
MAX_COLOR_CAST = 0.2
COLOR_MIXING_STD = 0.06
MAX_TEXTURE_AMPLITUDE = 0.2
DISTRACTOR_RADIUS_RANGE = (1.5, 5.0)
BLUR_STD_RANGE = (0.3, 1.1)
MAX_NOISE_STD = 0.05
LUMA_STEP_RANGE = (0.01, 0.06)  # of the lowest frequency; JPEG's quality 90 to 40
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
DCT_SIZE = 8


class Effects:
    """:param generator: the source of every random parameter, on the images' device."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._device = generator.device

    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator, device=self._device)

    def _sample_scalars(self, low: float, high: float, images: Tensor) -> Tensor:
        """One value per image, which broadcasts over its channels and pixels."""
        return self.sample_uniform(low, high, len(images), 1, 1, 1)

    def _sample_log_scalars(self, low: float, high: float, images: Tensor) -> Tensor:
        return self._sample_scalars(math.log(low), math.log(high), images).exp()

    def _sample_field(self, images: Tensor, channel_count: int, resolution: int) -> Tensor:
        """A smooth random image in [-1, 1]."""
        values = self.sample_uniform(-1, 1, len(images), channel_count, resolution, resolution)
        vertical, horizontal = (make_interpolation_matrix(size, resolution, self._device) for size in images.shape[2:])
        return vertical @ values @ horizontal.T

    def _sample_ramp(self, images: Tensor, slopes: Tensor) -> Tensor:
        """A plane that rises by `slopes` per pixel in a random direction, and is zero at the image's center."""
        rows, columns = _make_pixel_coordinates(images)
        angles = self._sample_scalars(0, math.tau, images)
        return slopes * angles.cos() * rows + slopes * angles.sin() * columns

    def change_background(self, images: Tensor, backgrounds: Tensor) -> Tensor:
        """Recolor and texture the static pixels: at times all, and at times only those of the dominant color."""
        dominant = compute_dominant_colors(backgrounds.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        distances = (backgrounds - dominant).abs().amax(dim=1, keepdim=True)
        is_backdrop = (2 - distances / self._sample_log_scalars(0.04, 0.6, images)).clamp(0, 1)
        colors = self.sample_uniform(0, 1, *dominant.shape)
        change = (colors - dominant) * self._sample_scalars(-0.2, 1, images).clamp_min(0) + self._sample_texture(images)
        recolored = (backgrounds + change).clamp(0, 1)
        return images + (recolored - backgrounds) * (is_backdrop * self._estimate_transparency(images, backgrounds))

    def _sample_texture(self, images: Tensor) -> Tensor:
        """Blotches, stripes or checks, with soft or hard edges."""
        first, second = (
            (self._sample_ramp(images, self._sample_log_scalars(low, 1.3, images)) + phase).sin()
            for low, phase in zip((0.15, 0.02), self.sample_uniform(0, math.tau, 2, len(images), 1, 1, 1), strict=True)
        )
        blotches = self._sample_field(images, 1, 6) + self._sample_scalars(0, 1, images) * self._sample_field(
            images, 1, 20
        )
        pattern = torch.where(self._sample_scalars(0, 1, images) < 0.5, first * second, blotches)
        pattern = (pattern * self._sample_log_scalars(0.7, 6, images)).clamp(-1, 1)
        tints = 1 + self._sample_scalars(0, 1, images) * self.sample_uniform(-1, 0, *images.shape[:2], 1, 1)
        amplitudes = self._sample_scalars(-0.4, 1, images).clamp_min(0) * MAX_TEXTURE_AMPLITUDE
        return amplitudes * (pattern * tints + 0.5 * self._sample_field(images, images.shape[1], 5))

    def _estimate_transparency(self, images: Tensor, backgrounds: Tensor) -> Tensor:
        """1 where the background shows, and 0 on objects. The objects' contrast is unknown, so the ramp is random."""
        differences = (images - backgrounds).abs().amax(dim=1, keepdim=True)
        return (1.1 - differences / self._sample_log_scalars(0.08, 0.5, images)).clamp(0, 1)

    def add_distractor(self, images: Tensor, backgrounds: Tensor) -> Tensor:
        """Draw a disc, a box or a translucent bar of any color, in front of the objects or behind them."""
        rows, columns = _make_pixel_coordinates(images)
        # Denser near the center, where a distractor is more likely to touch an object.
        centers = self.sample_uniform(-0.3, 0.3, 2, 2, len(images), 1, 1, 1).sum(dim=0)
        rows = rows - centers[0] * images.shape[2]
        columns = columns - centers[1] * images.shape[3]
        angles = self._sample_scalars(0, math.pi, images)
        is_bar = self._sample_scalars(0, 1, images) < 0.15
        radii = self._sample_scalars(*DISTRACTOR_RADIUS_RANGE, images)
        elongations = torch.where(is_bar, self._sample_log_scalars(1, 16, images), 1)
        along = (angles.cos() / elongations * rows + angles.sin() / elongations * columns).abs()
        across = (angles.cos() * columns - angles.sin() * rows).abs()
        is_round = self._sample_scalars(0, 1, images) < 0.65
        distances = torch.where(is_round, (along * along + across * across).sqrt(), torch.maximum(along, across))
        opacity = ((radii - distances) * self._sample_log_scalars(0.8, 5, images) + 0.5).clamp(0, 1)
        opacity = opacity * torch.where(is_bar, self._sample_scalars(0.2, 0.8, images), 1)
        is_behind = is_bar | (self._sample_scalars(0, 1, images) < 0.25)
        opacity = opacity * torch.where(is_behind, self._estimate_transparency(images, backgrounds), 1)
        return images.lerp(self.sample_uniform(-0.1, 1.1, *images.shape[:2], 1, 1).clamp(0, 1), opacity)

    def sample_poses(self, count: int, height: int, width: int) -> Tensor:
        """Affine maps (count, 2, 3) from y and x of the moved camera's image to the original's, both in [-1, 1]."""
        angles = self.sample_uniform(-MAX_ROTATION, MAX_ROTATION, count)
        zooms = 1 + self.sample_uniform(-MAX_ZOOM, MAX_ZOOM, count)
        shifts = self.sample_uniform(-2 * MAX_SHIFT, 2 * MAX_SHIFT, 2, count)
        cos = zooms * angles.cos()
        sin = zooms * angles.sin()
        entries = [cos, -sin * width / height, shifts[0] / height, sin * height / width, cos, shifts[1] / width]
        return torch.stack(entries, dim=1).view(count, 2, 3)

    def move_camera(self, images: Tensor, poses: Tensor) -> Tensor:
        """Warp by `poses`. What enters the view is unknown, so it is filled in three ways."""
        xy_poses = torch.cat([poses[:, :, :2].flip(2), poses[:, :, 2:]], dim=2).flip(1)
        grids = F.affine_grid(xy_poses, list(images.shape), align_corners=False)
        warped = torch.empty_like(images)
        for index, padding in enumerate(("border", "reflection", "border", "zeros")):
            warped[index::4] = F.grid_sample(images[index::4], grids[index::4], "bilinear", padding, False)
        return warped

    def change_lighting(self, images: Tensor) -> Tensor:
        """A gain, uneven illumination and haze."""
        slopes = self._sample_scalars(-MAX_GRADIENT, MAX_GRADIENT, images) * (2 / max(images.shape[2:]))
        unevenness = self._sample_scalars(-1, 1, images).clamp_min(0) * MAX_GRADIENT * self._sample_field(images, 1, 4)
        gains = self._sample_scalars(*GAIN_RANGE, images) * (1 + self._sample_ramp(images, slopes) + unevenness)
        return torch.addcmul(self._sample_scalars(-MAX_HAZE, MAX_HAZE, images), images, gains)

    def change_color(self, images: Tensor) -> Tensor:
        """A white balance error, and crosstalk between the channels that changes hue and saturation."""
        count, channel_count = images.shape[:2]
        identity = torch.eye(channel_count, device=self._device)
        crosstalk = COLOR_MIXING_STD * self.sample_uniform(-(3**0.5), 3**0.5, count, channel_count, channel_count)
        crosstalk = crosstalk + self.sample_uniform(-0.2, 0.2, count, 1, 1) * identity
        gains = 1 + self.sample_uniform(-MAX_COLOR_CAST, MAX_COLOR_CAST, count, channel_count, 1)
        matrices = gains * (identity + crosstalk - crosstalk.mean(dim=2, keepdim=True))
        return (matrices @ images.flatten(2)).view_as(images)

    def blur_images(self, images: Tensor) -> Tensor:
        stds = self._sample_scalars(*BLUR_STD_RANGE, images)[:, 0]
        vertical, horizontal = (_make_blur_matrices(size, stds)[:, None] for size in images.shape[2:])
        return vertical @ images @ horizontal.mT

    def add_noise(self, images: Tensor) -> Tensor:
        noise = torch.randn(images.shape, generator=self._generator, device=self._device)
        return torch.addcmul(images, noise, self._sample_scalars(0, MAX_NOISE_STD, images))

    def compress_images(self, images: Tensor) -> Tensor:
        """Imitate a lossy codec: halve the chroma's resolution, and quantize the cosine transform of blocks."""
        images = images.clamp(0, 1)
        steps = self._sample_scalars(*LUMA_STEP_RANGE, images)
        if images.shape[1] != len(LUMA_WEIGHTS):
            return _quantize_blocks(images, steps, 0.6)
        luma = LUMA_WEIGHTS[0] * images[:, :1] + LUMA_WEIGHTS[1] * images[:, 1:2] + LUMA_WEIGHTS[2] * images[:, 2:]
        chroma = _quantize_blocks(F.avg_pool2d(images[:, ::2] - luma, 2), 1.8 * steps, 1.2)
        red, blue = F.interpolate(chroma, scale_factor=2, mode="bilinear").split(1, dim=1)
        green = -(LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[2] * blue) / LUMA_WEIGHTS[1]
        return _quantize_blocks(luma, steps, 0.6) + torch.cat([red, green, blue], dim=1)


def _make_pixel_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """The rows (height, 1) and the columns (width,), from the image's center."""
    rows, columns = (torch.arange(size, device=images.device) - (size - 1) / 2 for size in images.shape[2:])
    return rows[:, None], columns


def _make_blur_matrices(size: int, stds: Tensor) -> Tensor:
    """(B, size, size): a Gaussian filter along one axis, for each of `stds` (B, 1, 1)."""
    positions = torch.arange(size, device=stds.device)
    exponents = (positions[:, None] - positions).square() / (-2 * stds.square())
    return exponents.clamp_min(-20).softmax(dim=2)  # smaller weights would be denormal, which is slow


def _quantize_blocks(planes: Tensor, steps: Tensor, growth: float) -> Tensor:
    """Round each block's cosine coefficients to multiples of `steps`, which rise by `growth` per frequency."""
    height, width = planes.shape[2:]
    padded = F.pad(planes, (0, -width % DCT_SIZE, 0, -height % DCT_SIZE), mode="replicate")
    frequencies = torch.arange(DCT_SIZE, device=planes.device)
    basis = F.normalize((frequencies[:, None] * (frequencies + 0.5) * (math.pi / DCT_SIZE)).cos(), dim=1)
    vertical, horizontal = (torch.block_diag(*[basis] * (size // DCT_SIZE)) for size in padded.shape[2:])
    table = (1 + growth * (frequencies[:, None] + frequencies - 1).clamp_min(0)).clamp_max(7)
    steps = steps * table.repeat(len(vertical) // DCT_SIZE, len(horizontal) // DCT_SIZE)
    coefficients = (vertical @ padded @ horizontal.T / steps).round() * steps
    return (vertical.T @ coefficients @ horizontal)[:, :, :height, :width]
