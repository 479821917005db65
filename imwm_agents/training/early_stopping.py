"""Early stopping: a stage that overfits ends with the weights that had the lowest held-out loss."""

import torch
from torch import Tensor

from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage

CHECK_COUNT = 16
MIN_CHECK_INTERVAL = 25  # steps
BATCH_COUNT = 4
MAX_LOSS_RATIO = 1.02  # up to this, the final weights are kept, since their learning rate has decayed
WEIGHT_PREFIX = "weights."
STEP_PREFIX = "step."


class WeightSelector:
    """Compares a stage's weights during its steps. All checks use the same held-out batches."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.tensors: dict[str, Tensor] = {}
        """The whole state, which a training checkpoint stores."""

    @property
    def selected_steps(self) -> dict[str, int]:
        """The steps after which the kept weights were reached, for the stages whose later steps were discarded."""
        names = sorted(name for name in self.tensors if name.startswith(STEP_PREFIX))
        return {name.removeprefix(STEP_PREFIX): int(self.tensors[name]) for name in names}

    def update(self, stage: Stage, validation: WindowSampler, step: int, steps: range) -> None:
        """Call after each of a stage's `steps`. After the last, this may restore earlier weights."""
        interval = max(len(steps) // CHECK_COUNT, MIN_CHECK_INTERVAL)
        completed_count = step + 1 - steps.start
        is_last = step == steps[-1]
        if not stage.has_stationary_loss or len(steps) <= interval or (completed_count % interval and not is_last):
            return
        loss = self._compute_loss(stage, validation)
        best_loss = self.tensors.get("loss", torch.inf)
        if is_last:
            weights = {
                name.removeprefix(WEIGHT_PREFIX): self.tensors.pop(name)
                for name in list(self.tensors)
                if name.startswith(WEIGHT_PREFIX)
            }
            if loss > MAX_LOSS_RATIO * best_loss:
                stage.trainable.load_state_dict(weights)
                self.tensors[STEP_PREFIX + stage.name] = self.tensors["count"]
            self.tensors.pop("loss", None)
        elif loss < best_loss:
            weights = stage.trainable.state_dict(prefix=WEIGHT_PREFIX)
            self.tensors |= {name: tensor.clone() for name, tensor in weights.items()}
            self.tensors |= {"loss": loss, "count": torch.tensor(completed_count)}

    @torch.no_grad()
    def _compute_loss(self, stage: Stage, validation: WindowSampler) -> Tensor:
        validation.set_seed(self._seed)
        progress = torch.ones((), device=validation.device)  # some losses' weights depend on it
        return (
            torch.stack([stage.compute_losses(validation, progress)["loss"] for _ in range(BATCH_COUNT)]).mean().cpu()
        )
