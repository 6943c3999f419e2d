"""Tests that an unusual argument either works or raises an error that names it."""

import json
import shutil

import pytest

import tcgl_jax
from tcgl_jax import UserError, build_index, cli, load_config, load_encoder, open_index, write_video
from tcgl_jax.configs import defaults
from tests.support import FIXTURES_DIRECTORY, make_seeded_clips

ENCODER_PATH = FIXTURES_DIRECTORY / "format_1/export.safetensors"
VIDEO_PATH = str(FIXTURES_DIRECTORY / "format_1/videos/a.mp4")


@pytest.fixture(scope="module")
def index_directory(tmp_path_factory):
    """An index of two copies of one video."""
    videos = shutil.copytree(FIXTURES_DIRECTORY / "format_1/videos", tmp_path_factory.mktemp("arguments") / "videos")
    shutil.copy(VIDEO_PATH, videos / "copy.mp4")
    build_index(videos, videos.with_name("index"), ENCODER_PATH)
    return str(videos.with_name("index"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([str(FIXTURES_DIRECTORY / "format_1/videos")], "video must be .*videos"),
        ([""], "video must be .*''"),
        (["--text", " "], "text must be"),
        *(([VIDEO_PATH, f"--start={value}"], "start must be") for value in ("1e15", "1e308", "inf", "nan", "-1")),
        ([VIDEO_PATH, "--start=2", "--end=1"], "end must be"),
        ([VIDEO_PATH, "--end=nan"], "end must be"),
        *(([query, "-k", "0"], "k must be .*got 0") for query in (VIDEO_PATH, "--duplicates")),
        *(
            ([query, f"--min-score={score}"], f"min-score.*got {score}")
            for query in (VIDEO_PATH, "--duplicates")
            for score in ("nan", 50)
        ),
    ],
)
def test_search_rejects_invalid_argument(index_directory, arguments, expected_message):
    with pytest.raises(SystemExit, match=expected_message):
        cli.main(["search", index_directory, *arguments])


@pytest.mark.parametrize(("query", "expected_count"), [(VIDEO_PATH, 2), ("--duplicates", 1)])
def test_search_with_huge_k_returns_all_results(index_directory, capsys, query, expected_count):
    cli.main(["search", index_directory, query, "-k", "9" * 23, "--json"])
    assert len(json.loads(capsys.readouterr().out)) == expected_count


def test_functions_reject_invalid_argument(index_directory, tmp_path):
    for call, expected_message in (
        (lambda: open_index(index_directory).search(VIDEO_PATH, k=2.5), "k must be"),
        (lambda: tcgl_jax.explain(ENCODER_PATH, VIDEO_PATH, start=1e15), "start must be"),
        (lambda: tcgl_jax.frame_strip(VIDEO_PATH, start=1e15), "start must be"),
        (lambda: tcgl_jax.frame_strip(VIDEO_PATH, count=0), "count=0"),
        (lambda: tcgl_jax.prepare("pretrain"), "data.path"),
        (lambda: tcgl_jax.adapt(tmp_path, tmp_path / "run", encoder=7), "type int"),
    ):
        with pytest.raises(UserError, match=expected_message):
            call()


@pytest.mark.slow
def test_explain_accepts_encoder_path():
    by_path, by_object = (
        tcgl_jax.explain(model, VIDEO_PATH).heat for model in (str(ENCODER_PATH), load_encoder(ENCODER_PATH))
    )
    assert (by_path == by_object).all()


@pytest.mark.slow
def test_adapt_accepts_encoder_object(tiny_hub_directory, tmp_path):
    write_video(tmp_path / "videos/a.mp4", make_seeded_clips((200, 16, 16, 3)), 4)
    encoder = load_encoder([tiny_hub_directory / "xclip", ENCODER_PATH], "float32")
    results = [tcgl_jax.adapt(tmp_path / "videos", tmp_path / "run", encoder) for _ in range(2)]
    assert results[0] == results[1]
    assert load_encoder(tmp_path / "run").base.identity == encoder.identity


def write_config(directory, expression):
    header = "from ml_collections import ConfigDict\nfrom tcgl_jax.configs import defaults\n"
    path = directory / "config.py"
    path.write_text(f"{header}def get_config():\n    return ConfigDict({expression})\n")
    return path


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("defaults.get_config().to_dict() | {'sead': 1}", "no config key 'sead'. Did you mean 'seed'"),
        ("{'train': {'stepz': 1}}", "no config key 'train.stepz'. Did you mean 'train.steps'"),
        ("{'train': 1}", "no config key 'train'"),
        ("{'train': {'steps': 'many'}}", "train.steps must be an integer"),
    ],
)
def test_config_file_with_invalid_key_is_rejected(tmp_path, expression, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_config(write_config(tmp_path, expression))


def test_config_object_with_unknown_key_is_rejected(tmp_path):
    config = load_config("quickstart").unlock()
    config.train.stepz = 1
    with pytest.raises(UserError, match=r"train\.stepz"):
        tcgl_jax.run(config, tmp_path)


def test_partial_config_file_uses_defaults(tmp_path):
    config = load_config(write_config(tmp_path, "{'seed': 3, 'model': {'depth': [1, 2, 1, 1]}}"), {"train.steps": "5"})
    expected = load_config(defaults.__file__, {"seed": 3, "model.depth": "1,2,1,1", "train.steps": 5})
    assert config.to_dict() == expected.to_dict()
