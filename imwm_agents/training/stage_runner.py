"""The gradient step that every stage takes."""

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from imwm_agents.training import distributed
from imwm_agents.training.cuda_graph import CudaGraphStep
from imwm_agents.training.optimizer import create_optimizers
from imwm_agents.training.sampler import WindowSampler, derive_seed
from imwm_agents.training.stages.base import Stage
from imwm_agents.utils.seeding import fork_global_rng

WARMUP_STEP_COUNT = 50
DECAY_FRACTION = 0.7
MAX_GRADIENT_NORM = 1.0
VALIDATION_BATCH_COUNT = 4


class StageRunner:
    """Optimizes one stage's loss on batches from `sampler`.

    :param step_count: the stage's gradient steps. A caller with a time budget may update the attribute.
    :param first_step: the steps that a resumed stage has already taken.
    :param cuda_bfloat16: on CUDA, compute hidden layers in bfloat16.
    :param cuda_graph: on CUDA, replay the step as one graph. This needs a single process, and a stage that reads no
        images from disk.
    """

    def __init__(
        self,
        stage: Stage,
        sampler: WindowSampler,
        step_count: int,
        first_step: int = 0,
        *,
        cuda_bfloat16: bool = False,
        cuda_graph: bool = False,
    ) -> None:
        device = sampler.device
        self.stage = stage
        self._sampler = sampler
        self.step_count = step_count
        self._step = first_step
        self._uses_bfloat16 = cuda_bfloat16 if device.type == "cuda" else has_cpu_bfloat16()
        # What changes from step to step is a tensor on the device, since a graph would freeze a Python number.
        self._progress = torch.zeros((), device=device)
        self._has_diverged = torch.zeros((), dtype=torch.bool, device=device)

        has_inputs_on_device = sampler.has_cached_images or not stage.reads_images
        is_captured = (
            cuda_graph and device.type == "cuda" and has_inputs_on_device and distributed.get_world_size() == 1
        )
        self._graph = CudaGraphStep(sampler.generator) if is_captured else None
        self._parameters = [parameter for parameter in stage.trainable.parameters() if parameter.requires_grad]
        self.optimizers = create_optimizers(self._parameters, stage.learning_rate, capturable=is_captured)
        self._schedulers = [
            LambdaLR(optimizer, lambda index: compute_learning_rate_factor(first_step + index, self.step_count))
            for optimizer in self.optimizers
        ]

    def run_step(self, *seed_keys: int) -> dict[str, Tensor]:
        """Take the next gradient step, and return the metrics of its batch, which are valid until the next call.

        :param seed_keys: determine the batch and dropout, so that a training checkpoint needs no generator state.
        """
        self._sampler.set_seed(*seed_keys)
        self._progress.fill_(self._step / self.step_count)
        with fork_global_rng(derive_seed(*seed_keys, 1), self._sampler.device):
            losses = self.update_weights() if self._graph is None else self._graph.run(self.update_weights)
        torch.autograd.graph.increment_version(self._parameters)  # the planner watches these; a replay skips them
        for scheduler in self._schedulers:
            scheduler.step()
        self._step += 1
        if self._sampler.device.type == "cpu" or self._step == self.step_count:  # on a GPU the check synchronizes
            self.raise_if_diverged()
        return losses

    def update_weights(self) -> dict[str, Tensor]:
        """The part of a step that runs on the device. It reads nothing on the host, and its shapes are fixed."""
        with self._enable_mixed_precision():
            losses = self.stage.compute_losses(self._sampler, self._progress)
        self._has_diverged.logical_or_(~losses["loss"].isfinite())
        losses["loss"].backward()
        distributed.average_gradients([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        with self._enable_mixed_precision():
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return {name: loss.detach() for name, loss in losses.items()}

    def raise_if_diverged(self) -> None:
        """Raise `FloatingPointError` if any step so far had a loss that is not finite."""
        if self._has_diverged:
            raise FloatingPointError(
                f"Training diverged by step {self._step} of the {self.stage.name} stage: the loss is not finite. Look "
                f"for outliers in the actions of demos, lower {self.stage.name}_learning_rate, or try another seed."
            )

    @torch.no_grad()
    def compute_validation_metrics(self, validation: WindowSampler) -> dict[str, float]:
        batches = [self.stage.compute_losses(validation, self._progress) for _ in range(VALIDATION_BATCH_COUNT)]
        return {name: torch.stack([batch[name] for batch in batches]).mean().item() for name in batches[0]}

    def _enable_mixed_precision(self) -> torch.autocast:
        dtype = torch.bfloat16 if self._uses_bfloat16 else None
        return torch.autocast(self._sampler.device.type, dtype, enabled=self._uses_bfloat16)


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """A linear warmup, a plateau, and a linear decay to zero."""
    return min((step + 1) / WARMUP_STEP_COUNT, 1, (1 - step / step_count) / DECAY_FRACTION)


def has_cpu_bfloat16() -> bool:
    """bfloat16 more than doubles the speed of a CPU that supports it, and is far slower on any other."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
