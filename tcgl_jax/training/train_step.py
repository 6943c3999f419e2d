"""The train state and the jitted, data-parallel train step that all tasks share.

A trainable model is a Flax module for which `model(**batch, train=True)` returns a dictionary of scalar metrics.
The metric named `loss` is minimized.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.dynamic_scale import DynamicScale
from flax.traverse_util import flatten_dict, unflatten_dict

from tcgl_jax.runtime import mesh
from tcgl_jax.runtime.compilation import FAST_COMPILE_OPTIONS, NetworkJit
from tcgl_jax.training.loss_scaling import create_dynamic_scale

Batch = dict[str, Any]
Metrics = dict[str, jax.Array]

# A stream's key depends on its position, so new streams must be appended.
_RNG_STREAM_NAMES = ("params", "color", "views", "dropout")


class TrainState(NamedTuple):
    """Everything that changes during training. Batches and RNG keys are functions of the seed and `step`.

    Attributes:
        step: The number of completed steps, as an int32 scalar.
        params: The trainable parameters.
        batch_stats: The batch normalization statistics.
        opt_state: The optimizer state.
        dynamic_scale: The loss scale, or None unless the model computes in float16.
    """

    step: jax.Array
    params: Any
    batch_stats: Any
    opt_state: optax.OptState
    dynamic_scale: DynamicScale | None = None

    @property
    def variables(self) -> dict[str, Any]:
        """The variable collections for `model.apply`."""
        return {"params": self.params, "batch_stats": self.batch_stats}

    def to_checkpoint(self) -> dict[str, Any]:
        """Returns the arrays to save. They exclude the loss scale, so the tree is the same for every compute dtype."""
        return self.variables | {"step": self.step, "optimizer": self.opt_state}

    @classmethod
    def from_checkpoint(cls, arrays: dict[str, Any], dynamic_scale: DynamicScale | None) -> "TrainState":
        """Combines `arrays` in the format of `to_checkpoint` with `dynamic_scale`."""
        return cls(arrays["step"], arrays["params"], arrays["batch_stats"], arrays["optimizer"], dynamic_scale)


class TrainStepFn(Protocol):
    """A jitted train step."""

    def __call__(self, state: TrainState, batch: Batch, /) -> tuple[TrainState, Metrics]:
        """Returns the next state and the step's metrics. `state` is donated, and must not be used afterward."""

    def lower(self, state: TrainState, batch: Batch, /) -> jax.stages.Lowered:
        """Lowers the step for `state` and `batch`, which may be abstract."""


class _GradientResult(NamedTuple):
    """The outputs of a forward and backward pass, other than the gradients.

    Attributes:
        metrics: The model's scalar metrics.
        dynamic_scale: The updated loss scale, or None without loss scaling.
        is_finite: Whether all gradients are finite, or None without loss scaling.
    """

    metrics: Metrics
    dynamic_scale: DynamicScale | None
    is_finite: jax.Array | None


def create_rngs(seed: int, step: jax.Array | int = 0) -> dict[str, jax.Array]:
    """Returns the `rngs` argument of `model.apply` for `step` of the run with `seed`."""
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), step), len(_RNG_STREAM_NAMES))
    return {name: keys[index] for index, name in enumerate(_RNG_STREAM_NAMES)}


def init_variables(model: nn.Module, seed: int, batch_shapes: Batch) -> Any:
    """Initializes a model.

    Args:
        model: A trainable model.
        seed: The seed of the random initialization.
        batch_shapes: A batch of arrays or `jax.ShapeDtypeStruct`s. Only the shapes and dtypes are used.

    Returns:
        The model's variable collections.
    """
    dummy_batch = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape[1:]), leaf.dtype), batch_shapes)
    return model.init(create_rngs(seed), **dummy_batch, train=False)


def create_train_state(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    seed: int,
    batch_shapes: Batch,
    pretrained_variables: dict[str, Any],
) -> TrainState:
    """Creates the state at step 0. This function can be traced, for example by `jax.eval_shape`.

    Args:
        model: A trainable model.
        optimizer: The optimizer.
        seed: The seed of the random initialization.
        batch_shapes: A batch of arrays or `jax.ShapeDtypeStruct`s.
        pretrained_variables: Any subtree of the model's variables. It replaces their random initial values.

    Returns:
        The initial state.
    """
    random_variables = init_variables(model, seed, batch_shapes)
    variables = unflatten_dict(flatten_dict(random_variables) | flatten_dict(pretrained_variables))
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=variables["params"],
        batch_stats=variables.get("batch_stats", {}),
        opt_state=optimizer.init(variables["params"]),
        dynamic_scale=create_dynamic_scale(model),
    )


def create_replicated_train_state(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    seed: int,
    batch_shapes: Batch,
    pretrained_variables: dict[str, Any],
) -> TrainState:
    """Runs `create_train_state` with the same arguments under `jax.jit`, and replicates the state on all devices."""
    create_state = jax.jit(
        functools.partial(create_train_state, model, optimizer, seed, batch_shapes),
        out_shardings=mesh.get_replicated_sharding(),
        compiler_options=FAST_COMPILE_OPTIONS,
    )
    return create_state(mesh.replicate(pretrained_variables))


def _compute_gradients(
    model: nn.Module, state: TrainState, batch: Batch, rngs: dict[str, jax.Array]
) -> tuple[Any, Any, _GradientResult]:
    """Runs one forward and backward pass, and returns the gradients, the new batch statistics and the other outputs."""

    def loss_fn(params: Any) -> tuple[jax.Array, tuple[Metrics, Any]]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        metrics, new_variables = model.apply(variables, **batch, train=True, rngs=rngs, mutable="batch_stats")
        return metrics["loss"], (metrics, new_variables.get("batch_stats", {}))

    if state.dynamic_scale is None:
        gradients, (metrics, batch_stats) = jax.grad(loss_fn, has_aux=True)(state.params)
        return gradients, batch_stats, _GradientResult(metrics, dynamic_scale=None, is_finite=None)
    grad_fn = state.dynamic_scale.value_and_grad(loss_fn, has_aux=True)
    dynamic_scale, is_finite, (_, (metrics, batch_stats)), gradients = grad_fn(state.params)
    return gradients, batch_stats, _GradientResult(metrics, dynamic_scale, is_finite)


def _accumulate_gradients(
    model: nn.Module, state: TrainState, batch: Batch, seed: int, microbatch_count: int
) -> tuple[Any, Any, _GradientResult]:
    """Runs `_compute_gradients` on each microbatch in turn, and averages the gradients and metrics."""

    def add_microbatch(
        carry: tuple[Any, Any], inputs: tuple[Batch, jax.Array]
    ) -> tuple[tuple[Any, Any], _GradientResult]:
        mean_gradients, batch_stats = carry
        microbatch, rng_step = inputs
        gradients, batch_stats, result = _compute_gradients(
            model, state._replace(batch_stats=batch_stats), microbatch, create_rngs(seed, rng_step)
        )
        mean_gradients = jax.tree.map(lambda mean, term: mean + term / microbatch_count, mean_gradients, gradients)
        return (mean_gradients, batch_stats), result

    # Microbatches are interleaved, so each has examples from every device's shard.
    microbatches = jax.tree.map(lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch)
    rng_steps = state.step * microbatch_count + jnp.arange(microbatch_count)
    initial_carry = (jax.tree.map(jnp.zeros_like, state.params), state.batch_stats)
    (gradients, batch_stats), results = jax.lax.scan(add_microbatch, initial_carry, (microbatches, rng_steps))

    # The loss scale changes once per step. It follows a microbatch that overflowed, if there is one.
    deciding_index = 0 if results.is_finite is None else jnp.argmin(results.is_finite)
    result = jax.tree.map(lambda values: values[deciding_index], results)
    return gradients, batch_stats, result._replace(metrics=jax.tree.map(jnp.mean, results.metrics))


def create_train_step(
    model: nn.Module, optimizer: optax.GradientTransformation, seed: int, accumulation_steps: int = 1
) -> TrainStepFn:
    """Creates the jitted train step, for a replicated state and a batch that is sharded over all devices.

    Args:
        model: A trainable model.
        optimizer: The optimizer.
        seed: The seed of the model's RNG streams.
        accumulation_steps: The number of microbatches per batch. It must divide the batch size.

    Returns:
        A function from a state and a batch to the next state and the model's metrics. With loss scaling, a step whose
        gradients overflow leaves the parameters and the optimizer state unchanged, and metrics include `loss_scale`.
    """

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        if accumulation_steps > 1:
            gradients, batch_stats, result = _accumulate_gradients(model, state, batch, seed, accumulation_steps)
        else:
            gradients, batch_stats, result = _compute_gradients(model, state, batch, create_rngs(seed, state.step))
        updates, opt_state = optimizer.update(gradients, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)

        metrics, dynamic_scale, is_finite = result
        if state.dynamic_scale is not None:
            assert dynamic_scale is not None
            # An overflow at the minimum scale is divergence. That update is applied, so that the loop reports it.
            should_update = jnp.asarray(is_finite) | (state.dynamic_scale.scale == dynamic_scale.minimum_scale)
            params = optax.tree.where(should_update, params, state.params)
            opt_state = optax.tree.where(should_update, opt_state, state.opt_state)
            metrics |= {"loss_scale": jnp.asarray(dynamic_scale.scale)}
        return TrainState(state.step + 1, params, batch_stats, opt_state, dynamic_scale), metrics

    # A recurrent model is faster with XLA's default options, which run its small matrix multiplications concurrently.
    jit: Callable[..., TrainStepFn] = jax.jit if getattr(model, "IS_RECURRENT", False) else NetworkJit
    return jit(
        train_step,
        in_shardings=(mesh.get_replicated_sharding(), mesh.get_batch_sharding()),
        out_shardings=mesh.get_replicated_sharding(),
        donate_argnums=0,
    )
