"""Creates Optax optimizers and learning rate schedules from the `optimizer` section of a config."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from tcgl_jax.errors import UserError

_STEP_DECAY_FACTOR = 0.1
# A Muon update has unit singular values, whereas an Adam update has entries of about unit size, so it is much smaller.
_MUON_LEARNING_RATE_MULTIPLIER = 25


def create_learning_rate_schedule(optimizer_config: ConfigDict, total_steps: int) -> optax.Schedule:
    """Creates a linear warmup followed by the decay that `optimizer_config.schedule` names.

    Args:
        optimizer_config: The `optimizer` section of a config. Its `schedule` is "cosine" (decay to zero), "step"
            (a tenfold drop halfway through the run) or "constant".
        total_steps: The length of the run, including the warmup.

    Returns:
        A function from the zero-based step to the learning rate.
    """
    peak_rate = optimizer_config.learning_rate
    warmup_steps = int(optimizer_config.warmup_fraction * total_steps)
    warmup = optax.linear_schedule(peak_rate / (warmup_steps + 1), peak_rate, max(1, warmup_steps))
    if optimizer_config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak_rate, max(1, total_steps - warmup_steps))
    else:
        drop_step = max(1, total_steps // 2 - warmup_steps)
        drops = {drop_step: _STEP_DECAY_FACTOR} if optimizer_config.schedule == "step" else {}
        decay = optax.piecewise_constant_schedule(peak_rate, drops)
    return optax.join_schedules([warmup, decay], [warmup_steps])


def _get_kernel_mask(params: Any) -> Any:
    """Returns a pytree that is True for kernels and False for vectors, such as biases and normalization scales."""
    return jax.tree.map(lambda param: param.ndim > 1, params)


def _get_muon_dimension_numbers(params: Any) -> Any:
    """Returns how Muon flattens each kernel to a matrix [inputs, outputs]. Vectors get None, which selects Adam."""

    def get_dimension_numbers(param: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if param.ndim <= 1:
            return None
        return optax.contrib.MuonDimensionNumbers(reduction_axis=tuple(range(param.ndim - 1)), output_axis=-1)

    return jax.tree.map(get_dimension_numbers, params)


def _get_learning_rate_multipliers(params: Any, optimizer_config: ConfigDict) -> Any:
    """Returns a pytree with each parameter's learning rate multiplier: 0 if frozen, `slowed_factor` or 1.

    The config keys `slowed` and `frozen` are regular expressions on parameter paths such as `backbone/conv1/kernel`.

    Raises:
        UserError: If one of the expressions matches no parameter.
    """
    paths_and_leaves, tree_structure = jax.tree.flatten_with_path(params)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths_and_leaves]
    multipliers = dict.fromkeys(names, 1.0)
    for config_key, multiplier in (("slowed", optimizer_config.slowed_factor), ("frozen", 0.0)):
        pattern = optimizer_config[config_key]
        if not pattern:
            continue
        matching_names = [name for name in names if re.search(pattern, name)]
        if not matching_names:
            prefixes = dict.fromkeys("/".join(name.split("/")[:2]) for name in names)
            raise UserError(
                f"optimizer.{config_key} matches no parameter, got '{pattern}'. "
                f"Parameter names begin with: {', '.join(prefixes)}."
            )
        multipliers |= dict.fromkeys(matching_names, multiplier)
    return jax.tree.unflatten(tree_structure, multipliers.values())


def _apply_learning_rate_multipliers(
    optimizer: optax.GradientTransformation, optimizer_config: ConfigDict
) -> optax.GradientTransformation:
    """Wraps `optimizer` to scale each parameter's update. The optimizer state keeps its structure."""

    def mask_gradient(gradient: jax.Array, multiplier: float) -> jax.Array:
        return gradient if multiplier else jnp.zeros_like(gradient)

    def scale_update(update: jax.Array, multiplier: float) -> jax.Array:
        return multiplier * update if multiplier else jnp.zeros_like(update)

    def update_fn(gradients: Any, opt_state: Any, params: Any = None) -> tuple[Any, Any]:
        multipliers = _get_learning_rate_multipliers(params, optimizer_config)
        # Zeroing excludes frozen parameters from the clipping norm, and lets XLA prune their backward pass.
        gradients = jax.tree.map(mask_gradient, gradients, multipliers)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return jax.tree.map(scale_update, updates, multipliers), opt_state

    return optax.GradientTransformation(optimizer.init, update_fn)


def create_optimizer(optimizer_config: ConfigDict, total_steps: int) -> optax.GradientTransformation:
    """Creates the optimizer, with its schedule, gradient clipping and per-parameter learning rates.

    AdamW and Muon apply decoupled weight decay to kernels only. Muon updates vectors with Adam. SGD follows PyTorch
    and adds the weight decay to every gradient.

    Args:
        optimizer_config: The `optimizer` section of a config.
        total_steps: The length of the run.

    Returns:
        The optimizer. Its `update` raises `UserError` if `frozen` or `slowed` matches no parameter.
    """
    schedule = create_learning_rate_schedule(optimizer_config, total_steps)
    momentum = optimizer_config.momentum
    weight_decay = optimizer_config.weight_decay
    if optimizer_config.name == "adamw":
        optimizer = optax.adamw(schedule, b1=momentum, weight_decay=weight_decay, mask=_get_kernel_mask)
    elif optimizer_config.name == "muon":
        optimizer = optax.contrib.muon(
            lambda step: _MUON_LEARNING_RATE_MULTIPLIER * schedule(step),
            beta=momentum,
            weight_decay=weight_decay,
            adam_b1=momentum,
            adam_learning_rate=schedule,
            muon_weight_dimension_numbers=_get_muon_dimension_numbers,
        )
    else:
        optimizer = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(schedule, momentum))
    if optimizer_config.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(optimizer_config.clip_norm), optimizer)
    if optimizer_config.frozen or optimizer_config.slowed:
        optimizer = _apply_learning_rate_multipliers(optimizer, optimizer_config)
    return optimizer
