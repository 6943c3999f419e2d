import json

import numpy as np
import pytest

from tcgl_jax import UserError, load_encoder
from tests.support import flatten_tree, read_results, run_config


def test_linear_probe_runs_every_split_and_aggregates_results(tiny_overrides, pretrained_run, tmp_path):
    video_directory = tiny_overrides["data.path"]
    paths = sorted(str(path.relative_to(video_directory)) for path in video_directory.glob("*/*"))
    for split_number in (1, 2):
        test_paths = paths[split_number::5]
        train_paths = [path for path in paths if path not in test_paths]
        (tmp_path / f"testlist0{split_number}.txt").write_text("\n".join([*test_paths, "bob/missing.avi"]))
        (tmp_path / f"trainlist0{split_number}.txt").write_text("\n".join(train_paths))
    workdir = tmp_path / "run"
    results = run_config("linear", tiny_overrides, workdir, encoder=pretrained_run, data__splits=tmp_path)
    first_top1, second_top1 = (read_results(workdir / name)["top1"] for name in ("split_1", "split_2"))
    assert results["top1"] == pytest.approx((first_top1 + second_top1) / 2)
    assert (results["splits"], results["videos_evaluated"], results["videos_missing"]) == (2, 24, 2)
    assert results["test_videos_seen_in_training"] >= 12

    classifier = load_encoder(workdir / "split_1")
    np.testing.assert_array_equal(
        flatten_tree(classifier.variables), flatten_tree(load_encoder(pretrained_run).variables)
    )
    confusion = json.loads((workdir / "split_1/classes.json").read_text())["confusion"]
    correct_count = sum(counts.get(true_class, 0) for true_class, counts in confusion.items())
    assert correct_count / 12 == pytest.approx(first_top1)
    with pytest.raises(UserError, match=r"Did you mean .*split_1"):
        load_encoder(workdir)
