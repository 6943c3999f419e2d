import pytest

from tcgl_jax import load_encoder
from tests.support import run_config


@pytest.mark.parametrize("task", ["linear", "finetune"])
def test_classifier_trains_on_all_videos_without_holdout(tiny_overrides, pretrained_run, tmp_path, task):
    overrides = {"encoder": pretrained_run, "data.test_fraction": 0, "data.validation_fraction": 0}
    results = run_config(task, tiny_overrides | overrides, tmp_path)
    assert results["videos_evaluated"] == 0
    assert len(load_encoder(tmp_path).training_video_ids) == 60
