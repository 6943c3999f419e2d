"""A new encoder is one module that registers itself."""

import copy
import dataclasses
import importlib
import sys

import numpy as np
import pytest

from tcgl_jax import UserError, build_index, cli, export_encoder, load_encoder, open_index
from tcgl_jax.encoders import pretrained, registry
from tcgl_jax.encoders.serialization.export_format import write_export
from tests.support import FIXTURES_DIRECTORY

VIDEO_DIRECTORY = FIXTURES_DIRECTORY / "format_1/videos"

MEAN_COLOR_MODULE = """
import dataclasses

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, UniformSampler
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.network import NetworkEncoder
from tcgl_jax.encoders.registry import register_encoder


@dataclasses.dataclass(frozen=True, eq=False)
class MeanColorEncoder(NetworkEncoder):
    identity = "mean-color-1"
    dimensions = 3
    training_data_description = "nothing"

    def get_video_sampling_spec(self, max_clips=10):
        return ClipSamplingSpec(FrameFormat(short_side=8), 8, UniformSampler(4, max_clips))

    def encode(self, clips):
        return {"features": clips.mean((2, 3))}


register_encoder("mean_color", MeanColorEncoder)
"""

SMALL_RESNET_MODULE = """
from tcgl_jax.encoders.pretrained.hub import register_hub_encoder
from tcgl_jax.encoders.pretrained.resnet50 import ResNet50Encoder


class SmallResNetEncoder(ResNet50Encoder):
    REPOSITORY = "example/small-resnet"
    REVISION = "0" * 40


register_hub_encoder("small_resnet", SmallResNetEncoder)
"""


@pytest.fixture
def _new_encoder_modules(tmp_path, monkeypatch):
    """Adds two modules to `encoders.pretrained`, and restores the registry afterward."""
    modules = {"mean_color": MEAN_COLOR_MODULE, "small_resnet": SMALL_RESNET_MODULE}
    module_directory = tmp_path / "modules"
    module_directory.mkdir()
    for name, source in modules.items():
        (module_directory / f"{name}.py").write_text(source)

    registry.get_registered_encoder_names()  # The built-in modules must register with the original.
    temporary_registry = copy.deepcopy(registry._NAMED_ENCODERS)
    temporary_registry._is_populated = False
    monkeypatch.setattr(registry, "_NAMED_ENCODERS", temporary_registry)
    monkeypatch.setattr(pretrained, "__path__", [*pretrained.__path__, str(module_directory)])
    importlib.invalidate_caches()
    yield
    for name in modules:
        sys.modules.pop(f"{pretrained.__name__}.{name}", None)


@pytest.mark.usefixtures("_new_encoder_modules", "mock_hub")
@pytest.mark.parametrize("name", ["mean_color", pytest.param("small_resnet", marks=pytest.mark.slow)])
def test_new_module_works_in_command_index_ensemble_and_export(name, tmp_path):
    videos = sorted(VIDEO_DIRECTORY.iterdir())
    cli.main(["embed", str(VIDEO_DIRECTORY), f"--encoder={name}", f"--out={tmp_path / 'a.npz'}"])
    expected = load_encoder(name).embed_videos(videos)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["embeddings"], expected)

    for source in (name, f"{name}+mean_color"):
        encoder = load_encoder(source)
        build_index(VIDEO_DIRECTORY, tmp_path / source, encoder)
        index = open_index(tmp_path / source)
        assert index.encoder.identity == encoder.identity
        assert index.search(videos[0])[0].score == pytest.approx(1, abs=1e-3)

        export_encoder(encoder, tmp_path / f"{source}.safetensors")
        exported_encoder = load_encoder(tmp_path / f"{source}.safetensors")
        assert exported_encoder.identity == encoder.identity
        np.testing.assert_array_equal(exported_encoder.embed_videos(videos), encoder.embed_videos(videos))


@pytest.mark.usefixtures("_new_encoder_modules")
def test_export_by_name_requires_source_and_unchanged_identity(tmp_path, monkeypatch):
    encoder = load_encoder("mean_color")
    path = tmp_path / "a.safetensors"
    with pytest.raises(UserError, match="register_encoder"):
        export_encoder(dataclasses.replace(encoder, source=""), path)
    export_encoder(encoder, path)
    monkeypatch.setattr(type(encoder), "identity", "mean-color-2")
    with pytest.raises(UserError, match="has changed"):
        load_encoder(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"kind": "unregistered_module"}, "kind must be one of"),
        ({"kind": "named", "name": "unregistered_module"}, "is not registered"),
    ],
)
def test_stored_names_are_never_imported(metadata, message, tmp_path):
    path = tmp_path / "a.safetensors"
    write_export(path, {}, metadata | {"identity": "", "seen_videos": None, "classes": []})
    with pytest.raises(UserError, match=message):
        load_encoder(path)
    assert "unregistered_module" not in sys.modules


@pytest.mark.parametrize(("name", "message"), [("", "non-empty"), ("a+b", "must not contain"), ("xclip", "already")])
def test_register_encoder_rejects_invalid_or_duplicate_name(name, message):
    assert registry.get_registered_encoder_names() == ["resnet50", "siglip2", "xclip", "xclip_whole"]
    with pytest.raises(UserError, match=message):
        registry.register_encoder(name, load_encoder)
