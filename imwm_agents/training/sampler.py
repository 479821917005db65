"""Random windows of demonstrations. A window is identified by the index of its first frame."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from imwm_agents.data import Demonstrations
from imwm_agents.models import Encoder
from imwm_agents.models.action_normalizer import ActionNormalizer
from imwm_agents.models.history_features import build_history_features
from imwm_agents.training.setpoints import compute_setpoints
from imwm_envs.spaces import FRAME_KEY

ENCODING_BATCH_SIZE = 64
CUDA_READ_BATCH_SIZE = 1024
MAX_FREE_MEMORY_FRACTION = 0.5


class WindowSampler:
    """Consecutive episodes with one frame per action block. Indices, actions and the generator are on the device.

    Images are read from disk on demand, unless they are cached: on CUDA, whenever they fit in half the free memory.

    :param episode_indices: consecutive indices into `demos`.
    :param normalizer: normalizes the actions, and determines the device.
    :param has_setpoints: whether a block is the increment of the setpoint, and not its actions.
    """

    blocks: Tensor
    """(frames, A): the normalized action block after each frame; zero after an episode's last."""
    vectors: dict[str, Tensor]
    """(frames, size): the state vectors, by key."""
    setpoints: Tensor
    """(frames, action size), with `has_setpoints`."""
    codes: Tensor
    """(frames, codes): the outputs of all inputs' encoders, after the fusion stage."""
    features: Tensor
    """(frames, F), after `cache_features`."""
    keypoints: Tensor
    """(frames, K, 2): the keypoint encoder's, after its stage."""
    backgrounds: Tensor
    """uint8 (1 or episodes, height, width, channels), from the start of the keypoint encoder's stage."""
    is_noise_free: Tensor
    """(frames,): whether the frame's episode has no action noise."""
    has_history: Tensor
    """(frames,): whether the previous frame is of the same episode."""

    def __init__(
        self,
        demos: Demonstrations,
        episode_indices: np.ndarray,
        normalizer: ActionNormalizer,
        has_setpoints: bool = False,
    ) -> None:
        self.device = normalizer.mean.device
        self.generator = torch.Generator(self.device)
        self._cameras = demos.image_columns
        self._frame_offset = int(demos.frame_offsets[episode_indices[0]])
        self._images: dict[str, Tensor] = {}
        self._read_batch_size = CUDA_READ_BATCH_SIZE if self.device.type == "cuda" else ENCODING_BATCH_SIZE
        self._window_starts: dict[tuple[int, bool], Tensor] = {}

        frame_counts = demos.episode_lengths[episode_indices] // demos.stride + 1
        last_frame_indices = np.repeat(frame_counts.cumsum(), frame_counts) - 1
        self._remaining_block_counts = torch.tensor(
            last_frame_indices - np.arange(frame_counts.sum()), device=self.device
        )
        is_noise_free = np.repeat(demos.episode_noise[episode_indices] == 0, frame_counts)
        self.is_noise_free = torch.tensor(is_noise_free, device=self.device)
        self.has_history = self._remaining_block_counts.roll(1) > 0
        self._episode_indices = (~self.has_history).cumsum(dim=0) - 1
        self._frame_offsets = np.append(0, frame_counts.cumsum())
        self.episode_count = len(episode_indices)
        self.recorded_episode_count = self.episode_count // demos.copy_count

        rows = slice(self._frame_offset, self._frame_offset + len(self))
        self.vectors = {
            key: torch.tensor(column[rows], device=self.device) for key, column in demos.vector_columns.items()
        }
        has_block = self._remaining_block_counts > 0
        actions = torch.from_numpy(demos.get_actions(episode_indices)).float().to(self.device)
        if has_setpoints:
            self.setpoints = torch.tensor(compute_setpoints(demos)[rows], device=self.device)
            actions = (self.setpoints.roll(-1, dims=0) - self.setpoints)[has_block]
        self.blocks = actions.new_zeros(len(self), normalizer.block_size)
        self.blocks[has_block] = normalizer.normalize(actions).view(-1, normalizer.block_size)

        if self.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            frame_size = sum(math.prod(column.shape[1:]) for column in self._cameras.values())
            if len(self) * frame_size <= MAX_FREE_MEMORY_FRACTION * free_bytes:
                self.cache_images()

    @property
    def has_cached_images(self) -> bool:
        return bool(self._images)

    def __len__(self) -> int:
        return len(self._remaining_block_counts)

    def set_seed(self, *keys: int) -> None:
        """Make the following samples depend only on `keys`."""
        self.generator.manual_seed(derive_seed(*keys))

    def load_images(self, frame_indices: Tensor, key: str = FRAME_KEY) -> Tensor:
        """One camera's uint8 (B, height, width, channels)."""
        if key in self._images:
            return self._images[key][frame_indices]
        images = [self._cameras[key][index] for index in (self._frame_offset + frame_indices).tolist()]
        return torch.from_numpy(np.stack(images)).to(self.device)

    def get_backgrounds(self, frame_indices: Tensor) -> Tensor:
        return self.backgrounds[self._episode_indices[frame_indices].clamp_max(len(self.backgrounds) - 1)]

    def get_episode_frames(self, episode_index: int, count: int) -> Tensor:
        """The indices of `count` evenly spaced frames of one episode."""
        start, stop = self._frame_offsets[episode_index : episode_index + 2]
        return torch.from_numpy(np.linspace(start, stop - 1, count).round()).long().to(self.device)

    def get_action_chunks(self, starts: Tensor, block_count: int) -> Tensor:
        """The normalized actions (B, `block_count`, A) after each start."""
        return self.blocks[starts[:, None] + torch.arange(block_count, device=starts.device)]

    def get_window_starts(self, block_count: int, *, noise_free: bool = False) -> Tensor:
        """The indices of the frames that at least `block_count` blocks of the same episode follow."""
        key = (block_count, noise_free)
        if key not in self._window_starts:
            is_start = self._remaining_block_counts >= block_count
            if noise_free:
                is_start &= self.is_noise_free
            self._window_starts[key] = is_start.nonzero()[:, 0]
        return self._window_starts[key]

    def sample_window_starts(self, count: int, block_count: int, *, noise_free: bool = False) -> Tensor:
        """A stratified sample of `get_window_starts`, in random order."""
        starts = self.get_window_starts(block_count, noise_free=noise_free)
        # Stratified, because a repeated window would be its own negative, and shuffling all starts is slow.
        strata = self.sample_uniform(count).argsort()
        positions = (strata + self.sample_uniform(count).double()) * (len(starts) / count)
        return starts[positions.long().clamp_max(len(starts) - 1)]

    def sample_future_indices(self, frame_indices: Tensor) -> Tensor:
        """For each frame, itself or a later one of its episode. Nearer frames are more probable."""
        fractions = self.sample_uniform(len(frame_indices)) ** 2
        return frame_indices + (fractions * (self._remaining_block_counts[frame_indices] + 0.999)).long()

    def sample_history_features(self, frame_indices: Tensor, probability: float) -> Tensor:
        """Each frame's history features with `probability`, and otherwise zeros, as in a plan from a single image."""
        feature_changes = self.features[frame_indices] - self.features[frame_indices - 1]
        history_features = build_history_features(feature_changes, self.blocks[frame_indices - 1])
        is_included = self.has_history[frame_indices] & (self.sample_uniform(len(frame_indices)) < probability)
        return history_features * is_included[:, None]

    def sample_weighted(self, count: int, probabilities: Tensor) -> Tensor:
        """Indices into `probabilities`, with replacement."""
        cumulative = probabilities.float().cumsum(dim=0)  # a CUDA graph cannot capture `torch.multinomial`
        return torch.searchsorted(cumulative, self.sample_uniform(count), right=True).clamp_max(len(cumulative) - 1)

    def sample_integers(self, count: int, stop: int) -> Tensor:
        return torch.randint(stop, (count,), generator=self.generator, device=self.device)

    def sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def cache_features(self, encoder: Encoder) -> None:
        """Encode every frame into `features`, so that later stages need no images."""
        self.features = self.transform_images(encoder, (encoder.output_size,))

    def cache_images(self) -> None:
        """Copy every frame to the device, so that `load_images` needs neither the host nor the disk."""
        for key, column in self._cameras.items():
            self._images[key] = self.transform_images(lambda batch: batch, column.shape[1:], torch.uint8, key)

    @torch.no_grad()
    def transform_images(
        self,
        transform: Callable[[Tensor], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
        key: str = FRAME_KEY,
    ) -> Tensor:
        """(frames, *shape): the results of `transform`, which takes a batch of images, for every frame of a camera."""
        # Preallocated: small results that outlive the large activations would fragment the heap by gigabytes.
        output = torch.empty(len(self), *shape, dtype=dtype, device=self.device)
        for start in range(0, len(self), self._read_batch_size):
            stop = min(start + self._read_batch_size, len(self))
            output[start:stop] = transform(self._read_images(key, start, stop))
        return output

    def _read_images(self, key: str, start: int, stop: int) -> Tensor:
        if key in self._images:
            return self._images[key][start:stop]
        images = self._cameras[key][self._frame_offset + start : self._frame_offset + stop]
        return torch.tensor(images, device=self.device)


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])
