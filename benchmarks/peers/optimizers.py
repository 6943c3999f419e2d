"""The pretraining recipes' optimizers in PyTorch: SGD and Muon."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5
_KERNEL_LEARNING_RATE_FACTOR = 25  # Muon's learning rate, relative to that of the biases and scales.


def _orthogonalize_update(update: Tensor) -> Tensor:
    """Approximately orthogonalizes `update`, viewed as [outputs, inputs], by Newton-Schulz iteration."""
    matrix = update.flatten(1)
    row_count, column_count = matrix.shape
    is_tall = row_count > column_count
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = (matrix.T if is_tall else matrix) / (matrix.norm() + 1e-8)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    if is_tall:
        x = x.T * (row_count / column_count) ** 0.5
    return x.reshape(update.shape)


def _make_muon_step(
    model: nn.Module, learning_rates: Iterator[float], momentum: float, weight_decay: float
) -> Callable[[], None]:
    """Returns a step of Muon for kernels and NAdam for vectors.

    `torch.optim.Muon` is not equivalent: it accepts only matrices, and computes in bfloat16.
    """
    momentum_buffers = {weight: torch.zeros_like(weight) for weight in model.parameters() if weight.ndim > 1}
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    nadam = torch.optim.NAdam(vectors, betas=(momentum, 0.999), momentum_decay=1e9, foreach=True)
    step_numbers = itertools.count(1)

    @torch.no_grad()
    def apply_gradients() -> None:
        step = next(step_numbers)
        learning_rate = nadam.param_groups[0]["lr"] = next(learning_rates)
        nadam.step()
        kernel_learning_rate = _KERNEL_LEARNING_RATE_FACTOR * learning_rate
        # Nesterov momentum with bias correction, up to a scale that orthogonalization removes.
        gradient_weight = (1 / momentum - 1) * (1 - momentum ** (step + 1)) / (1 - momentum**step)
        for kernel, buffer in momentum_buffers.items():
            buffer.lerp_(kernel.grad, 1 - momentum)
            update = _orthogonalize_update(buffer.add(kernel.grad, alpha=gradient_weight))
            kernel.mul_(1 - kernel_learning_rate * weight_decay).sub_(update, alpha=kernel_learning_rate)

    return apply_gradients


def _iterate_cosine_schedule(config: ConfigDict, step_count: int) -> Iterator[float]:
    warmup_steps = int(config.warmup_fraction * step_count)
    decay_steps = step_count - warmup_steps
    for step in range(warmup_steps):
        yield config.learning_rate * (step + 1) / (warmup_steps + 1)
    for step in range(decay_steps):
        yield config.learning_rate * (1 + math.cos(math.pi * step / decay_steps)) / 2


def make_optimizer_step(
    model: nn.Module, config: ConfigDict, fused: bool, step_count: int | None = None
) -> Callable[[], object]:
    """Creates the optimizer that `config` names.

    Args:
        model: The model to update.
        config: A config's `optimizer` section.
        fused: Whether SGD uses its fused kernel.
        step_count: The length of Muon's warmup and cosine schedule. With None, the learning rate is constant.

    Returns:
        A function that applies the model's current gradients.
    """
    if config.name != "muon":
        return torch.optim.SGD(
            model.parameters(), config.learning_rate, config.momentum, weight_decay=config.weight_decay, fused=fused
        ).step
    if step_count is None:
        learning_rates: Iterator[float] = itertools.repeat(config.learning_rate)
    else:
        learning_rates = _iterate_cosine_schedule(config, step_count)
    return _make_muon_step(model, learning_rates, config.momentum, config.weight_decay)
