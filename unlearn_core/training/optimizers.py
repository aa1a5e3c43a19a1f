"""Muon (Jordan et al., 2024), batched over weights of equal shape, with a step that a CUDA graph can hold."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from unlearn_core.torch_private import foreach_lerp_, foreach_mul_, foreach_sub_

# The coefficients of x, x³ and x⁵ in each Newton-Schulz iteration (Cesista, 2025).
_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
MAX_ITERATION_COUNT = len(_COEFFICIENTS)
_EPSILON = 1e-7
_ADAM_BETAS = (0.8, 0.95)
_UPDATE_RMS = 0.2
"""The root mean square of a typical Adam update, to which updates are scaled so that the rates compare."""
_MIN_SIDE, _MAX_ASPECT_RATIO = 4, 128


class Muon(torch.optim.Optimizer):
    """Orthogonalises the Nesterov momentum of each matrix, and updates all other parameters by fused AdamW.

    Args:
        groups: Parameter groups. One with `use_adam` is left to AdamW whatever its shapes.
        lr: The learning rate. A group's rate may be replaced with a tensor on the device.
        momentum: The momentum of the matrices.
        iteration_count: The number of Newton-Schulz iterations, at most `MAX_ITERATION_COUNT`.
        dtype: The precision of those iterations.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        momentum: float,
        iteration_count: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0, "use_adam": False, "fused": True})
        self._momentum, self._iteration_count, self._dtype = momentum, iteration_count, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices: list[Tensor] = []
            others: list[Tensor] = []
            for parameter in group["params"]:
                if parameter.grad is not None:
                    (matrices if _is_matrix(parameter) and not group["use_adam"] else others).append(
                        parameter
                    )
            if matrices:
                self._update_matrices(matrices, group["lr"], group["weight_decay"])
            if others:
                self._update_by_adamw(others, group["lr"], group["weight_decay"])

    def _update_matrices(self, weights: list[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        gradients, buffers = _get_gradients(weights), self._get_state(weights, "momentum_buffer")
        foreach_lerp_(buffers, gradients, 1 - self._momentum)
        foreach_lerp_(gradients, buffers, self._momentum)
        if weight_decay:
            foreach_mul_(weights, 1 - lr * weight_decay)
        weights_by_shape = defaultdict(list)
        for weight in weights:
            weights_by_shape[weight.shape].append(weight)
        for batch in weights_by_shape.values():
            # The order of a matrix's columns is free, and this one needs no copy of a channels-last kernel.
            stacked = torch.stack([gradient.movedim(1, -1) for gradient in _get_gradients(batch)])
            updates = orthogonalize(stacked.flatten(2).to(self._dtype), self._iteration_count)
            scale = lr * (_UPDATE_RMS * math.sqrt(max(updates.shape[1:])))
            foreach_sub_(batch, updates.float().mul_(scale).reshape(stacked.shape).movedim(-1, 2).unbind())

    def _update_by_adamw(self, parameters: list[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        adamw(
            parameters,
            _get_gradients(parameters),
            self._get_state(parameters, "exp_avg"),
            self._get_state(parameters, "exp_avg_sq"),
            [],
            self._get_state(parameters, "step"),
            fused=True,
            amsgrad=False,
            beta1=_ADAM_BETAS[0],
            beta2=_ADAM_BETAS[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=_EPSILON,
            maximize=False,
        )

    def _get_state(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        """Returns the state tensor `name` of each parameter, which starts at zero."""
        for parameter in parameters:
            if name not in (state := self.state[parameter]):
                state[name] = parameter.new_zeros(()) if name == "step" else torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


def orthogonalize(matrices: Tensor, iteration_count: int) -> Tensor:
    """Moves the singular values of `matrices` [count, rows, columns] towards 1 (Newton-Schulz)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, iteration_count).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_(min=_EPSILON)
    for linear, cubic, quintic in _COEFFICIENTS[:iteration_count]:
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def _is_matrix(parameter: Tensor) -> bool:
    """Excludes vectors, tokens, depthwise kernels and very thin matrices, which have too few directions."""
    if parameter.ndim < 2 or parameter.shape[1] == 1:
        return False
    short_side, long_side = sorted((len(parameter), math.prod(parameter.shape[1:])))
    return short_side >= _MIN_SIDE and long_side <= _MAX_ASPECT_RATIO * short_side


def _get_gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
