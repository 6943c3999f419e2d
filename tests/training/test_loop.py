import jax
import numpy as np
import pytest
from flax import linen as nn

from tcgl_jax import load_config
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate

PLAIN_SGD = {"name": "sgd", "momentum": 0.0, "weight_decay": 0.0, "schedule": "constant", "warmup_fraction": 0.0}


class MeanEstimator(nn.Module):
    @nn.compact
    def __call__(self, values, train):
        mean = self.param("mean", nn.initializers.zeros, ())
        return {"loss": ((mean - values) ** 2).mean() / 2}


@pytest.mark.parametrize(("lengths", "has_static_shapes"), [((3, 3, 3), True), ((3, 5, 2), False)])
def test_train_and_evaluate_matches_gradient_descent(lengths, has_static_shapes, tmp_path):
    config = load_config("finetune", {"train.steps": 3, "train.batch_size": 2, "optimizer.learning_rate": 0.5})
    config.optimizer.update(PLAIN_SGD)

    def make_batches(*_):
        for length in lengths:
            yield {"values": np.full((2, length), 8, np.float32)}

    job = TrainingJob(
        model=MeanEstimator(),
        batch_shapes={"values": jax.ShapeDtypeStruct((2, 3), np.float32)},
        examples_per_epoch=6,
        make_batches=make_batches,
        evaluate=lambda variables: {},
        metadata={},
        has_static_shapes=has_static_shapes,
    )
    variables, _ = train_and_evaluate(job, config, tmp_path)
    assert variables["params"]["mean"] == pytest.approx(4 + 2 + 1)  # Each step halves the distance from 0 to 8.
