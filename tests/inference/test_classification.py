import csv
import io
import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax

from tcgl_jax import UserError, classify, load_encoder, write_video
from tcgl_jax.inference import scorers
from tests.data_pipelines.media import encode_video
from tests.support import FIXTURES_DIRECTORY, load_reference_outputs, make_seeded_clips, read_results, run_config


def write_lossless_video(path, frames):
    return encode_video(path, frames, codec="ffv1", pixel_format="bgr0")


def test_classify_by_examples_returns_probabilities_and_applies_min_score(
    run_command, tiny_overrides, examples_directory, pretrained_run
):
    paths = sorted(tiny_overrides["data.path"].glob("*/00[05]*"))
    arguments = "classify", *paths, "--examples", examples_directory, "--encoder", pretrained_run, "--json"
    rows = json.loads(run_command(*arguments))
    for row in rows:
        assert 0 < row["runner_up_score"] <= row["score"] <= 1 - row["runner_up_score"] + 1e-6
        assert row["label"] not in (None, row["runner_up"])

    min_score = np.median([row["score"] for row in rows])
    thresholded_rows = json.loads(run_command(*arguments, "--min-score", min_score))
    expected_labels = [row["label"] if row["score"] > min_score else None for row in rows]
    assert [row["label"] for row in thresholded_rows] == expected_labels


def test_classify_with_linear_run_applies_its_head(tiny_overrides, pretrained_run, tmp_path):
    run_config("linear", tiny_overrides, tmp_path, encoder=pretrained_run)
    encoder = load_encoder(tmp_path)
    paths = sorted(tiny_overrides["data.path"].glob("hop/*"))
    probabilities = softmax(encoder.embed_videos(paths) @ encoder.head["kernel"] + encoder.head["bias"], -1)
    predictions = classify(paths, model=tmp_path)
    assert [prediction.label for prediction in predictions] == [encoder.classes[i] for i in probabilities.argmax(1)]
    np.testing.assert_allclose([prediction.score for prediction in predictions], probabilities.max(1), atol=1e-5)


def test_classify_splits_and_merges_segments(run_command, tiny_hub_directory, tmp_path):
    video_path = tmp_path / "a.mp4"
    encoder_path = tiny_hub_directory / "xclip"
    write_video(video_path, make_seeded_clips((250, 16, 16, 3)), 25)
    flags = "--labels", "=hop, bob,,Bob", "--encoder", encoder_path, "--segments", "--csv"
    rows = csv.DictReader(io.StringIO(run_command("classify", video_path, *flags)))
    assert [(float(row["start"]), float(row["end"])) for row in rows] == [(0, 4), (4, 10)]

    first, second = classify(video_path, encoder_path, labels="hop", segment_seconds=4)
    (merged,) = classify(video_path, encoder_path, labels="hop", segment_seconds=4, merge=True)
    assert (merged.start, merged.end) == (0, 10)
    assert merged.score == pytest.approx(0.4 * first.score + 0.6 * second.score)


def test_classify_by_labels_matches_transformers(tiny_hub_directory, tmp_path, monkeypatch):
    reference = load_reference_outputs("tiny_xclip")
    *class_names, background_text = reference["texts"]
    probabilities = softmax(reference["logits"], -1)[:, :-1]
    monkeypatch.setattr(scorers, "_BACKGROUND_TEXT", background_text)
    monkeypatch.setattr(scorers, "class_name_to_text", str)
    clips = make_seeded_clips((2, 4, 16, 16, 3))
    paths = [write_lossless_video(tmp_path / f"{index}.mkv", clip) for index, clip in enumerate(clips)]
    for labels in (class_names, class_names[::-1]):
        predictions = classify(paths, load_encoder(tiny_hub_directory / "xclip", "float32"), labels=labels)
        assert [prediction.label for prediction in predictions] == [class_names[i] for i in probabilities.argmax(1)]
        np.testing.assert_allclose([prediction.score for prediction in predictions], probabilities.max(1), atol=1e-3)


def test_classify_ignores_black_borders(mock_hub, tmp_path):
    frames = make_seeded_clips((8, 16, 20, 3))
    original_path = write_lossless_video(tmp_path / "original.mkv", frames)
    padded_path = write_lossless_video(tmp_path / "padded.mkv", np.pad(frames, ((0, 0), (0, 0), (40, 0), (0, 0))))
    original, padded = classify([original_path, padded_path], labels="bob,hop")
    assert padded.label == original.label
    assert padded.score == pytest.approx(original.score, abs=1e-3)


def test_classify_reports_static_video_for_motion_encoder(examples_directory, pretrained_run, tmp_path):
    write_video(tmp_path / "static.mp4", np.zeros((30, 16, 16, 3), np.uint8), 25)
    (prediction,) = classify(tmp_path / "static.mp4", pretrained_run, examples_directory)
    assert (prediction.label, prediction.score) == (None, None)
    assert "nothing moves" in prediction.error


@pytest.mark.parametrize("config_name", ["zero_shot", "zero_shot_paper"])
def test_classify_with_zero_shot_run_reproduces_its_accuracy(tiny_overrides, tiny_hub_directory, tmp_path, config_name):
    overrides = {
        "encoder": tiny_hub_directory / "xclip",
        "classes.vectors": tiny_hub_directory / "xclip",
        "classes.splits": 1,
        "tarn.hidden": 4,
        "tarn.semantic_hidden": 4,
        "train.batch_size": 1,
    }
    run_config(config_name, tiny_overrides | overrides, tmp_path)
    dataset_directory = tiny_overrides["data.path"]
    test_classes = json.loads((tmp_path / "class_split.json").read_text())["test"]
    predictions = classify([dataset_directory / name for name in test_classes], model=tmp_path, labels=test_classes)
    is_correct = [f"/{prediction.label}/" in prediction.path for prediction in predictions]
    assert np.mean(is_correct) == read_results(tmp_path)["accuracy"]
    with pytest.raises(UserError, match="needs --labels"):
        classify(dataset_directory, model=tmp_path)


def test_classify_with_format_1_few_shot_run(tmp_path):
    fixture_directory = FIXTURES_DIRECTORY / "format_1"
    video_path = fixture_directory / "videos/a.mp4"
    for class_name, example_path in (("same", video_path), ("other", fixture_directory / "other.mp4")):
        (tmp_path / class_name).mkdir()
        shutil.copy(example_path, tmp_path / class_name)
    (prediction,) = classify(video_path, model=fixture_directory / "few_shot", examples=tmp_path)
    expected = json.loads((fixture_directory / "few_shot.json").read_text())
    assert [prediction.label, prediction.score] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "finetune or linear run"),
        ({"labels": "a,b"}, "need the siglip2 or xclip"),
        ({"labels": " , "}, "from 1 to 10,000 labels"),
        ({"labels": "a", "min_score": 50}, "a fraction"),
        ({"labels": "a", "segment_seconds": 0}, r"from 0\.5 to 60"),
        ({"examples": "nowhere"}, "does not exist"),
    ],
)
def test_classify_rejects_invalid_arguments(tiny_overrides, pretrained_run, arguments, message):
    with pytest.raises(UserError, match=message):
        classify(tiny_overrides["data.path"], pretrained_run, **arguments)
