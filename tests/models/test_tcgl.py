import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

from tcgl_jax import load_config
from tcgl_jax.configs.ablations import ABLATIONS
from tcgl_jax.models.tcgl import SnippetFeatures
from tcgl_jax.tasks.networks import build_tcgl
from tcgl_jax.training.train_step import create_rngs
from tests.models import reference_tcgl
from tests.models.random_arrays import make_random_variables

NO_AUGMENTATION = {"loss.view1.edge_removal": 0, "loss.view1.feature_masking": 0}


def get_loss_variants():
    """Returns the config overrides, by name, of each variant that changes the formula of the loss."""
    variants = {
        "joins": {"loss.order_reads_joins": True},
        "joins_without_graph": {
            "loss.order_reads_joins": True,
            "loss.order_reads_graph": False,
            "sampling.snippets": 4,
        },
    }
    for group_name, ablations in ABLATIONS.items():
        if group_name not in ("views", "recipe"):
            variants |= ablations
    return variants


LOSS_VARIANTS = get_loss_variants()


def make_random_inputs(config, video_count, feature_count, seed):
    """Returns random (features, order, sources) for `compute_losses`. The features are independent of the order."""
    rng = np.random.default_rng(seed)
    sampling = config.sampling
    snippets = rng.standard_normal((video_count, sampling.tuples, sampling.snippets, feature_count), np.float32)
    frame_sets = rng.standard_normal((video_count, sampling.snippets, sampling.frame_sets, feature_count), np.float32)
    order = rng.random(snippets.shape[:3]).argsort().astype(np.int32)
    joins = rng.uniform(-0.05, 0.05, (*order.shape, sampling.snippets)) if config.loss.order_reads_joins else None
    features = SnippetFeatures(snippets, frame_sets if sampling.frame_sets > 1 else None, joins)
    return features, order, jnp.arange(video_count)


def evaluate_heads(config):
    """Returns the metrics, the parameters and the inputs of the TCGL heads, for random parameters and inputs."""
    model = build_tcgl(config)
    inputs = make_random_inputs(config, video_count=3, feature_count=8, seed=0)
    variables = make_random_variables(
        jax.eval_shape(lambda: model.init(create_rngs(0), *inputs, train=False, method="compute_losses"))
    )
    compute_losses = jax.jit(functools.partial(model.apply, train=False, method="compute_losses"))
    with jax.default_matmul_precision("highest"):
        metrics = compute_losses(variables, *inputs, rngs=create_rngs(0))
    return metrics, variables["params"], inputs


@pytest.mark.parametrize("overrides", LOSS_VARIANTS.values(), ids=LOSS_VARIANTS)
def test_tcgl_loss_matches_reference_for_each_variant(overrides):
    config = load_config("pretrain_paper", overrides | NO_AUGMENTATION)
    metrics, params, (features, order, _) = evaluate_heads(config)
    expected_losses = []
    for video in range(len(order)):
        snippets = features.snippets[video, 0]
        frame_sets = () if features.frame_sets is None else features.frame_sets[video]
        joins = None if features.joins is None else features.joins[video, 0]
        expected_losses.append(
            reference_tcgl.total_loss(snippets, frame_sets, joins, order[video, 0], params, config.loss)
        )
    assert metrics["loss"] == pytest.approx(np.mean(expected_losses), rel=1e-4)
    assert ("joint" in params["order"]) == config.loss.order_gate


def test_default_video_loss_uses_standardized_features_without_projection():
    config = load_config("pretrain")
    metrics, params, (features, _, sources) = evaluate_heads(config)
    embeddings = scipy.stats.zscore(features.snippets.reshape(-1, 8)).reshape(features.snippets.shape)
    expected = reference_tcgl.video_loss(embeddings, sources, config.loss.video_temperature)
    assert metrics["video_loss"] == pytest.approx(expected, rel=1e-4)
    assert "video" not in params


def test_graph_augmentation_changes_graph_loss_but_not_order_loss():
    intra_losses, order_losses = [], []
    for overrides in ({}, NO_AUGMENTATION, *ABLATIONS["views"].values()):
        metrics, _, _ = evaluate_heads(load_config("pretrain_paper", overrides))
        intra_losses.append(round(float(metrics["intra_loss"]), 5))
        order_losses.append(float(metrics["order_loss"]))
    assert len(set(intra_losses)) == len(intra_losses)
    assert order_losses == pytest.approx([order_losses[0]] * len(order_losses))


@pytest.mark.parametrize(
    ("config_name", "metric_name", "min_accuracy", "max_accuracy"),
    [("pretrain", "order_accuracy", 0.15, 0.185), ("pretrain_paper", "order_accuracy_given_graph", 0.35, 0.54)],
)
def test_order_accuracy_after_training_on_noise(config_name, metric_name, min_accuracy, max_accuracy):
    """The paper's order head learns the label from the graph's edges. The default head stays at chance."""
    config = load_config(config_name, {"loss.lambda_video": 0, "sampling.frame_sets": 1})
    model = build_tcgl(config)
    optimizer = optax.adam(1e-2)
    init_inputs = make_random_inputs(config, video_count=2, feature_count=16, seed=0)
    variables = jax.jit(lambda: model.init(create_rngs(0), *init_inputs, train=False, method="compute_losses"))()

    @jax.jit
    def train_step(variables, opt_state, inputs):
        def loss_fn(variables):
            metrics = model.apply(variables, *inputs, train=False, method="compute_losses", rngs=create_rngs(0))
            return metrics["order_loss"], metrics

        gradients, metrics = jax.grad(loss_fn, has_aux=True)(variables)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(variables, updates), opt_state, metrics[metric_name]

    opt_state = optimizer.init(variables)
    accuracies = []
    for seed in range(600):
        inputs = make_random_inputs(config, video_count=128, feature_count=16, seed=seed)
        variables, opt_state, accuracy = train_step(variables, opt_state, inputs)
        accuracies.append(float(accuracy))
    assert min_accuracy < np.mean(accuracies[-50:]) < max_accuracy
