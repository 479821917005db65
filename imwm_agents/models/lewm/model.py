"""LeWM, as an implementation of the `WorldModel` protocol."""

from typing import Self

import torch
from torch import Tensor, nn

from imwm_agents.models.config import MAX_SIZES
from imwm_agents.models.layers import disable_autocast, flatten_candidates, repeat_per_candidate
from imwm_agents.models.lewm.checkpoint import read_checkpoint
from imwm_agents.models.lewm.config import PROJECTOR_NORMS, LeWMConfig
from imwm_agents.models.lewm.hub import get_released_statistics, resolve_weights_path
from imwm_agents.models.lewm.predictor import Predictor
from imwm_agents.models.lewm.vit import VisionTransformer
from imwm_agents.models.protocols import ActionStatistics, History
from imwm_agents.utils.files import PathLike
from imwm_agents.utils.validation import validate_integer


class LeWM(nn.Module):
    """A vision transformer, and a causal transformer that predicts its next latent.

    :param block_size: the elements in one action block, which is `block_length` times the action size.
    :param block_length: environment steps per action block.
    """

    def __init__(
        self, config: LeWMConfig, image_shape: tuple[int, int, int], block_size: int, block_length: int = 5
    ) -> None:
        super().__init__()
        self.config = config
        self.image_shape = image_shape
        self.block_size = block_size
        self.block_length = block_length
        self.action_statistics: ActionStatistics | None = None
        self.task: str | None = None
        self.visuals: str | None = None
        self.encoder = VisionTransformer(image_shape, config)
        self.projector = _make_projector(config.encoder_width, config)
        self.predictor = Predictor(block_size, config)
        self.predictor_projector = _make_projector(config.predictor_output, config)
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: PathLike,
        *,
        released: str | None = None,
        block_length: int = 5,
        revision: str | None = None,
    ) -> Self:
        """Read a frozen model from a checkpoint of stable-worldmodel or le-wm.

        :param name_or_path: a .pt file beside its config.json, a directory with one such file, or a hub id.
        :param released: the task, if the files are one of the four released models. It selects the published action
            statistics. A released model's hub id implies it.
        :param block_length: environment steps per action block (upstream's `frameskip`), which the files do not state.
        :param revision: a branch, tag or commit on the hub.
        """
        validate_integer("block_length", block_length, 1, MAX_SIZES["block_length"])
        path, task = resolve_weights_path(name_or_path, released, revision)
        config, image_shape, block_size, weights = read_checkpoint(path)
        try:
            with torch.device("meta"):  # checks every shape before the sizes are allocated
                cls(config, image_shape, block_size, block_length).load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ValueError(f"{path} is not a complete LeWM. {' '.join(str(error).split())}") from error
        with torch.random.fork_rng(devices=[]):  # the layers initialize from the global generator
            model = cls(config, image_shape, block_size, block_length)
        model.load_state_dict(weights)
        if task:
            statistics = get_released_statistics(task)
            if (expected_size := len(statistics.mean) * block_length) != block_size:
                raise ValueError(
                    f"released={task!r} requires {expected_size} action inputs at block_length={block_length}, "
                    f"but {path} has {block_size}."
                )
            model.action_statistics = statistics
            model.task = task
            model.visuals = "reference"
        return model.requires_grad_(False)

    def encode(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) to latents (B, D)."""
        cls_token = self.encoder(images)
        with disable_autocast(cls_token):
            return self.projector(cls_token.float())

    def rollout(self, latent: Tensor, actions: Tensor, history: History | None = None) -> Tensor:
        """Latents (B, D) and normalized actions (B, S, H, A) to the final latents (B, S, D)."""
        return self.rollout_trajectory(latent, actions, history)[-1]

    def rollout_trajectory(self, latent: Tensor, actions: Tensor, history: History | None = None) -> list[Tensor]:
        """Like `rollout`, but returns the latents (B, S, D) after every block."""
        batch_size, candidate_count = actions.shape[:2]
        observed_latents = latent[:, None]
        blocks = flatten_candidates(actions)
        if history is not None:
            observed_latents = torch.cat([history.latents, observed_latents], dim=1)
            blocks = torch.cat([repeat_per_candidate(history.blocks, candidate_count), blocks], dim=1)
        predictor = self.predictor
        latents = list(repeat_per_candidate(observed_latents, candidate_count).unbind(dim=1))
        conditionings = [predictor.compute_conditioning(block) for block in blocks.unbind(dim=1)]
        cache = predictor.create_cache()
        first_index = len(latents) - 1
        for index in range(first_index, len(conditionings)):
            context_start = max(0, index + 1 - self.config.context)
            if context_start or index == first_index:  # when the context slides, every frame's position changes
                for position, frame_index in enumerate(range(context_start, index)):
                    predictor.encode_token(cache, position, latents[frame_index], conditionings[frame_index])
            output = predictor.predict(cache, index - context_start, latents[index], conditionings[index])
            latents.append(self.predictor_projector(output))
        return [predicted.view(batch_size, candidate_count, -1) for predicted in latents[first_index + 1 :]]

    def predict_next(self, latents: Tensor, blocks: Tensor) -> Tensor:
        """Observed latents (T, B, D) and the blocks (T, B, A) executed after them to their successors (T, B, D)."""
        cache = self.predictor.create_cache()
        outputs = []
        for position, (latent, block) in enumerate(zip(latents, blocks, strict=True)):
            outputs.append(self.predictor.predict(cache, position, latent, self.predictor.compute_conditioning(block)))
        with disable_autocast(latents):
            return self.predictor_projector(torch.cat(outputs).float()).view_as(latents)


def _make_projector(input_size: int, config: LeWMConfig) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_size, config.projector_mlp),
        PROJECTOR_NORMS[config.projector_norm](config.projector_mlp),
        nn.GELU(),
        nn.Linear(config.projector_mlp, config.latent_size),
    )
