import sys

import jax
import pytest

from tcgl_jax import load_config
from tcgl_jax.errors import UserError
from tcgl_jax.models import backbones
from tcgl_jax.models.backbones import registry
from tcgl_jax.tasks.networks import build_tcgl, get_pretraining_batch_shapes
from tcgl_jax.training.train_step import init_variables

NEW_BACKBONE_SOURCE = """
from flax import linen as nn

from tcgl_jax.models.backbones.base import VideoBackbone
from tcgl_jax.models.backbones.registry import register_backbone


class PatchNetwork(VideoBackbone):
    DEPTH_LENGTH = 1

    @nn.compact
    def __call__(self, x, mode, stage_hook=lambda x: x):
        return stage_hook(nn.Conv(self.width, (1, 8, 8), strides=(1, 8, 8), name="patches")(x))


register_backbone("patch_network", PatchNetwork)
"""


@pytest.fixture
def new_backbone_name(tmp_path, monkeypatch):
    """Adds one file to the backbones package, and resets the registry so that it scans the package again."""
    (tmp_path / "patch_network.py").write_text(NEW_BACKBONE_SOURCE)
    monkeypatch.setattr(backbones, "__path__", [*backbones.__path__])
    monkeypatch.setattr(registry._BACKBONES, "_entries", registry._BACKBONES.get_entries())
    monkeypatch.setattr(registry._BACKBONES, "_is_populated", False)
    backbones.__path__.append(str(tmp_path))
    yield "patch_network"
    sys.modules.pop(f"{backbones.__name__}.patch_network", None)


def test_new_backbone_file_is_usable_from_config(new_backbone_name):
    config = load_config(
        "pretrain_paper", {"model.backbone": new_backbone_name, "model.width": 12, "model.depth": (1,)}
    )
    variables = jax.eval_shape(lambda: init_variables(build_tcgl(config), 0, get_pretraining_batch_shapes(config)))
    assert new_backbone_name in registry.get_backbone_names()
    assert variables["params"]["backbone"]["patches"]["kernel"].shape == (1, 8, 8, 3, 12)
    assert variables["params"]["inter"]["projection"]["kernel"].shape == (12, 12)


def test_validate_backbone_rejects_unknown_name():
    with pytest.raises(UserError, match=r"model\.backbone must be one of c3d, r2plus1d, .*r3d_light, got 'r4d'"):
        registry.validate_backbone("r4d", (1, 1, 1, 1))


@pytest.mark.parametrize("depth", [(1, 1, 1), (1, 1, 1, 14), (1, 1, 1, -1), (1, 1, 1, 1.5)])
def test_validate_backbone_rejects_invalid_depth(depth):
    with pytest.raises(UserError, match=r"model\.depth must be 4 integers from 0 to 13, got \(1, 1, 1"):
        registry.validate_backbone("c3d", depth)
