import shutil

import numpy as np
import pytest

from tcgl_jax import UserError, build_index, classify, load_encoder, open_index
from tcgl_jax.utils.arrays import l2_normalize
from tests.support import run_config


def test_ensemble_averages_cosines_and_routes_text_to_text_member(
    tiny_overrides, tiny_hub_directory, pretrained_run, tmp_path
):
    video_directory = tmp_path / "videos"
    shutil.copytree(tiny_overrides["data.path"], video_directory, ignore=shutil.ignore_patterns("00[1-5]*"))
    paths = sorted(video_directory.glob("*/*"))
    text_member = tiny_hub_directory / "xclip"
    members = [pretrained_run, text_member]

    member_embeddings = [l2_normalize(load_encoder(member).embed_videos(paths)) for member in members]
    expected_cosines = np.mean([embeddings @ embeddings.T for embeddings in member_embeddings], 0)
    ensemble = load_encoder("+".join(map(str, members)))
    embeddings = ensemble.embed_videos(paths)
    np.testing.assert_allclose(embeddings @ embeddings.T, expected_cosines, atol=1e-5)

    build_index(video_directory, tmp_path / "ensemble_index", members)
    build_index(video_directory, tmp_path / "member_index", text_member)
    ensemble_hits = open_index(tmp_path / "ensemble_index").search(text="hop")
    member_hits = open_index(tmp_path / "member_index").search(text="hop")
    assert [hit.path for hit in ensemble_hits] == [hit.path for hit in member_hits]

    ensemble_rows = classify(paths, ensemble, labels="bob,hop")
    member_rows = classify(paths, text_member, labels="bob,hop")
    assert [(row.label, row.score) for row in ensemble_rows] == [(row.label, row.score) for row in member_rows]
    with pytest.raises(UserError, match="need the siglip2 or xclip"):
        classify(paths, [pretrained_run, tiny_hub_directory / "resnet"], labels="bob")


@pytest.mark.parametrize("config_name", ["linear", "few_shot", "zero_shot"])
def test_ensemble_works_as_task_encoder(tiny_overrides, tiny_hub_directory, pretrained_run, tmp_path, config_name):
    overrides = {
        "encoder": f"{tiny_hub_directory / 'xclip'}+{pretrained_run}",
        "classes.vectors": tiny_hub_directory / "xclip",
        "tarn.hidden": 4,
        "episodes.ways": 2,
        "episodes.validation": 20,
        "episodes.test": 20,
        "train.steps": 1,
    }
    run_config(config_name, tiny_overrides | overrides, tmp_path)
    assert len(load_encoder(tmp_path).members) == 2

    video_directory = tiny_overrides["data.path"]
    classify_arguments = {"linear": {}, "few_shot": {"examples": video_directory}, "zero_shot": {"labels": "bob,hop"}}
    predictions = classify(video_directory / "bob", tmp_path, **classify_arguments[config_name])
    assert [0 < prediction.score <= 1 for prediction in predictions] == [True] * 10
