import shutil

from tests.support import read_results, run_config


def test_retrieval_uses_encoder_config_and_counts_training_overlap(tiny_overrides, pretrained_run, tmp_path):
    overrides = tiny_overrides | {"encoder": pretrained_run}
    results = run_config("retrieval", overrides, tmp_path / "same_split", clip__size=8)  # The encoder's size wins.
    assert results == {name: value for name, value in read_results(pretrained_run).items() if name in results}

    renamed_directory = shutil.copytree(tiny_overrides["data.path"], tmp_path / "renamed")
    for path in list(renamed_directory.glob("*/*")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    results = run_config(
        "retrieval", overrides, tmp_path / "other_split", data__path=renamed_directory, data__test_fraction=0.9
    )
    # Pretraining used 48 of the 60 videos and held out 12.
    assert results["videos_evaluated"] - 12 <= results["test_videos_seen_in_training"] <= 48
