import argparse
from pathlib import Path

import numpy as np
import pytest

from tcgl_jax import UserError, cli, load_encoder
from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.encoders.serialization.torch_import import convert_torch_weights
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.utils.arrays import compute_logits
from tests.support import compute_relative_error, load_reference_outputs, make_seeded_clips, make_seeded_weights

SOURCE = Path("model.pt")
C3D_LAYER_NAMES = ["1", "2", "3a", "3b", "4a", "4b", "5a", "5b"]
C3D_MEAN_BGR = [90.25, 97.66, 101.41]


def make_placeholder_weights(network_name):
    """Returns a state dict of ones that takes no memory."""
    shapes = load_reference_outputs(network_name)["shapes"]
    return {name: np.broadcast_to(np.float32(1), shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("network_name", ["r3d_18", pytest.param("r2plus1d_18", marks=pytest.mark.slow)])
def test_convert_torchvision_weights_matches_reference(network_name):
    expected = load_reference_outputs(network_name)
    encoder = convert_torch_weights(SOURCE, make_seeded_weights(expected["shapes"]), None).with_dtype("float32")
    features = encoder.embed_clips(make_seeded_clips((2, 8, 32, 32, 3)))
    assert compute_relative_error(features, expected["eval"]) < 1e-4
    assert compute_relative_error(compute_logits(encoder.head, features)[:, :8], expected["first_logits"]) < 1e-4


def test_convert_torch_weights_infers_prefix_and_depth():
    weights = make_placeholder_weights("r3d")
    weights |= {name.replace("conv2.block1", "conv2.blocks.0"): weight for name, weight in weights.items()}
    checkpoint = {f"model.module.base_network.{name}": weight for name, weight in weights.items()}
    checkpoint["model.module.fc7.bias"] = np.ones(3)
    assert convert_torch_weights(SOURCE, checkpoint, "motion").spec.depth == (2, 1, 1, 1)


@pytest.mark.parametrize(
    ("replacements", "input_kind", "message"),
    [
        ({}, None, "--input motion"),
        ({"conv3.block1.bn1.running_var": None}, "rgb", "conv3.block1.bn1.running_var is missing"),
        ({"conv3.block1.bn1.bias": np.ones(7)}, "rgb", r"conv3.block1.bn1.bias is \[7\], not \[128\]"),
        ({"conv6.weight": np.ones(7)}, "rgb", "conv6.weight is unexpected"),
        ({"bn1.bias": np.full(64, np.nan)}, "rgb", "bn1.bias holds values that are not finite"),
        ({"teacher.conv1.weight": np.ones((64, 3, 3, 3, 3))}, "rgb", "several networks"),
        ({"conv1.temporal_spatial_conv.weight": None}, "rgb", "holds no C3D"),
    ],
)
def test_convert_torch_weights_reports_mismatch(replacements, input_kind, message):
    """A replacement of None removes the tensor."""
    weights = make_placeholder_weights("r3d") | replacements
    weights = {name: weight for name, weight in weights.items() if weight is not None}
    with pytest.raises(UserError, match=message):
        convert_torch_weights(SOURCE, weights, input_kind)


@pytest.mark.slow
def test_import_command_converts_tcgl_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    expected = load_reference_outputs("r3d")
    weights = make_seeded_weights(expected["shapes"])
    state_dict = {f"module.base_network.{name}": torch.tensor(weight) for name, weight in weights.items()}
    state_dict["module.base_network.bn1.num_batches_tracked"] = torch.tensor(5)
    torch.save({"model": state_dict, "opt": argparse.Namespace(lr=0.1), "epoch": 3}, tmp_path / "a.pt")

    cli.main(["import", str(tmp_path / "a.pt"), "--input", "rgb", "--out", str(tmp_path / "a.safetensors")])
    features = load_encoder(tmp_path / "a.safetensors", "float32").embed_clips(make_seeded_clips())
    assert compute_relative_error(features, expected["eval"]) < 1e-4


def create_torch_c3d_layers(torch):
    nn = torch.nn
    torch.manual_seed(0)
    widths = [3, 64, 128, 256, 256, 512, 512, 512, 512]
    layers = nn.ModuleDict()
    for index, name in enumerate(C3D_LAYER_NAMES):
        layers[f"conv{name}"] = nn.Conv3d(widths[index], widths[index + 1], 3, padding=1)
    layers.update({"fc6": nn.Linear(8192, 4096), "fc7": nn.Linear(4096, 4096), "fc8": nn.Linear(4096, 487)})
    for layer in layers.values():
        nn.init.kaiming_normal_(layer.weight)
    return layers


def compute_torch_c3d_features(torch, layers, clips):
    """Returns fc7 before its ReLU, [B, 4096], for uint8 RGB `clips` [B, 16, 128, 171, 3]."""
    nn = torch.nn
    pixels = (clips[..., [2, 1, 0]] - C3D_MEAN_BGR)[:, :, 8:120, 30:142]
    x = torch.tensor(pixels, dtype=torch.float32).permute(0, 4, 1, 2, 3)
    special_pools = {"1": nn.MaxPool3d((1, 2, 2)), "5b": nn.MaxPool3d(2, padding=(0, 1, 1))}
    with torch.no_grad():
        for name in C3D_LAYER_NAMES:
            x = layers[f"conv{name}"](x).relu()
            if not name.endswith("a"):
                x = special_pools.get(name, nn.MaxPool3d(2))(x)
        return layers["fc7"](layers["fc6"](x.flatten(1)).relu()).numpy()


@pytest.mark.slow
def test_imported_sports_c3d_segments_match_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    layers = create_torch_c3d_layers(torch)
    torch.save(layers.state_dict(), tmp_path / "c3d.pickle", _use_new_zipfile_serialization=False)
    cli.main(["import", str(tmp_path / "c3d.pickle"), "--out", str(tmp_path / "c3d.safetensors")])

    video_path = tmp_path / "a.mp4"
    write_video(video_path, make_seeded_clips((20, 24, 32, 3)), 25)
    frames = np.array([frame.to_rgb() for frame in read_frames(video_path, FrameFormat(0, 128, 171))])
    expected = compute_torch_c3d_features(torch, layers, np.stack([frames[:16], frames[4:]]))

    encoder = load_encoder(tmp_path / "c3d.safetensors", "float32")
    results = encoder.extract([ExtractionRequest(video_path)], ClipSelection(max_segments=64), FeatureCache(tmp_path))
    ((_, (actual,)),) = results
    assert compute_relative_error(actual.features[:, 0], expected) < 1e-4
