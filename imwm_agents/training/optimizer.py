"""The optimizers: Muon for hidden layers' weight matrices, and AdamW for the other parameters."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from imwm_envs.rendering.triton_import import import_triton

WEIGHT_DECAY = 0.05
MOMENTUM = 0.9
ADAM_BETAS = (MOMENTUM, 0.99)
MUON_MIN_DIMENSION = 32
ADAM_UPDATE_RMS = 0.2
NEWTON_SCHULZ_ITERATION_COUNT = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Muon(Optimizer):
    """Orthogonalized Nesterov momentum, scaled to the RMS of an AdamW update so that one learning rate serves both.

    `torch.optim.Muon` rejects convolutions, and always computes in bfloat16, which is very slow on most CPUs.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float | Tensor) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():  # one batch per shape launches far fewer GPU kernels
                directions = torch.stack([self._update_momentum(weight).flatten(1) for weight in weights])
                scale = ADAM_UPDATE_RMS * max(directions.shape[1:]) ** 0.5
                # Float32 first: under autocast the result is bfloat16, in which the product would be rounded.
                updates = orthogonalize(directions).float() * (scale * group["lr"])
                decay = 1 - WEIGHT_DECAY * group["lr"]
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(decay).sub_(update.reshape(weight.shape))

    def _update_momentum(self, weight: Tensor) -> Tensor:
        """Add the gradient to the momentum, and return the Nesterov direction."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum_buffer"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring all singular values of (B, rows, columns) near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def create_optimizers(parameters: list[nn.Parameter], learning_rate: float, capturable: bool) -> list[Optimizer]:
    """Muon and AdamW, each unless it would have no parameters. Each learning rate is a tensor on their device.

    :param capturable: whether the steps will be captured in a CUDA graph.
    """
    import_triton()  # before an optimizer imports it in the way that crashes after a render with Mesa
    matrices = [parameter for parameter in parameters if _is_hidden_matrix(parameter)]
    others = [parameter for parameter in parameters if not _is_hidden_matrix(parameter)]
    lr = torch.tensor(learning_rate, device=parameters[0].device)
    optimizers: list[Optimizer] = []
    if matrices:
        optimizers.append(Muon(matrices, lr.clone()))
    if others:
        optimizers.append(AdamW(others, lr, ADAM_BETAS, weight_decay=WEIGHT_DECAY, fused=True, capturable=capturable))
    return optimizers


def _is_hidden_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.flatten(1).shape) >= MUON_MIN_DIMENSION
