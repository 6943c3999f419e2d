from contextlib import closing

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tcgl_jax.training.metrics import MetricWriter, read_metrics


def test_metric_writer_discards_repeated_steps_from_both_logs(tmp_path):
    for resumed_step, loss_by_step in ((0, {1: 4.0, 2: 3.0, 3: 9.0, 4: 9.0}), (2, {3: 2.0})):
        with closing(MetricWriter(tmp_path, resumed_step)) as writer:
            for step, loss in loss_by_step.items():
                writer.write(step, {"loss": loss, "learning_rate": 0.5})

    expected = [(1, 4.0), (2, 3.0), (3, 2.0)]
    assert [(row["step"], row["loss"]) for row in read_metrics(tmp_path)] == expected
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected
    assert [event.value for event in events.Scalars("learning_rate")] == [0.5] * 3


def test_metric_writer_discards_later_and_incomplete_rows(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3, "lo')
    with closing(MetricWriter(tmp_path, resumed_step=1)) as writer:
        writer.write(2, {"loss": 0.5})
        assert read_metrics(tmp_path) == [{"step": 1}, {"step": 2, "loss": 0.5}]
