import jax
import numpy as np
import optax
import pytest

from tcgl_jax import UserError, load_config
from tcgl_jax.training.optimizers import create_learning_rate_schedule, create_optimizer


def test_paper_config_uses_step_decay_and_pytorch_sgd():
    optimizer_config = load_config("pretrain_paper").optimizer
    schedule = create_learning_rate_schedule(optimizer_config, total_steps=300)
    assert [float(schedule(step)) for step in (0, 149, 150, 299)] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])

    optimizer = create_optimizer(optimizer_config, total_steps=300)
    weight = np.float32([2.0])  # Weight decay adds 0.001 to each gradient.
    first_update, opt_state = optimizer.update(np.float32([1.0]), optimizer.init(weight), weight)
    second_update, _ = optimizer.update(np.float32([0.0]), opt_state, weight)
    assert first_update[0] == pytest.approx(-1e-3 * 1.001, rel=1e-5)
    assert second_update[0] == pytest.approx(-1e-3 * (0.9 * 1.001 + 0.001), rel=1e-5)


def create_muon_optimizer():
    overrides = {"name": "muon", "schedule": "constant", "warmup_fraction": 0.0, "learning_rate": 1e-3}
    optimizer_config = load_config("pretrain").optimizer
    optimizer_config.update(overrides)
    return create_optimizer(optimizer_config, total_steps=10)


def test_muon_orthogonalizes_kernel_updates_and_uses_adam_for_vectors():
    optimizer = create_muon_optimizer()
    kernel_gradient = np.random.default_rng(0).standard_normal((3, 1, 3, 4, 5), np.float32)
    gradients = {"kernel": kernel_gradient, "bias": np.float32([3, -0.1])}
    params = {"kernel": np.zeros_like(kernel_gradient), "bias": np.ones(2, np.float32)}

    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)

    # The Newton-Schulz iteration keeps the singular vectors, and brings each singular value within a third of 1.
    left_vectors, _, right_vectors = np.linalg.svd(kernel_gradient.reshape(-1, 5), full_matrices=False)
    singular_values = left_vectors.T @ updates["kernel"].reshape(-1, 5) @ right_vectors.T / (-25 * 1e-3)
    np.testing.assert_allclose(singular_values, np.diag(np.diag(singular_values).clip(0.66, 1.34)), atol=1e-4)

    adam = optax.nadam(1e-3)
    adam_updates, _ = adam.update(gradients, adam.init(params))
    np.testing.assert_allclose(updates["bias"], adam_updates["bias"], rtol=1e-5)


def test_muon_state_keeps_checkpoint_paths():
    opt_state = create_muon_optimizer().init({"kernel": np.zeros((3, 4)), "bias": np.zeros(4)})
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(opt_state)]
    assert paths == [
        "inner_states/adam/inner_state/0/count",
        "inner_states/adam/inner_state/0/mu/bias",
        "inner_states/adam/inner_state/0/nu/bias",
        "inner_states/adam/inner_state/2/count",
        "inner_states/muon/inner_state/0/count",
        "inner_states/muon/inner_state/0/mu/kernel",
        "inner_states/muon/inner_state/0/ns_coeffs",
        "inner_states/muon/inner_state/3/count",
    ]


@pytest.mark.parametrize("optimizer_name", ["adamw", "muon", "sgd"])
def test_frozen_and_slowed_patterns_scale_matching_updates(optimizer_name):
    rng = np.random.default_rng(0)
    params = {
        "backbone": {layer: {"kernel": rng.normal(size=(3, 4))} for layer in ("conv1", "conv2")},
        "head": np.ones(4),
    }

    def compute_update_norms(**patterns):
        overrides = {f"optimizer.{key}": value for key, value in (patterns | {"name": optimizer_name}).items()}
        optimizer = create_optimizer(load_config("pretrain", overrides).optimizer, total_steps=10)
        updates, _ = optimizer.update(jax.tree.map(np.cos, params), optimizer.init(params), params)
        return np.array([optax.tree.norm(update) for update in jax.tree.leaves(updates)])

    norm_ratios = compute_update_norms(frozen="conv1", slowed="^backbone/") / compute_update_norms()
    np.testing.assert_allclose(norm_ratios, [0, 0.1, 1], rtol=1e-5)
    with pytest.raises(UserError, match=r"frozen matches no parameter.*backbone/conv1"):
        compute_update_norms(frozen="stem")
