"""Converting a PyTorch checkpoint to an encoder."""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from tcgl_jax.encoders import sports_c3d
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.serialization.encoder_state import get_head_shapes
from tcgl_jax.encoders.serialization.export_format import require_matching_shapes
from tcgl_jax.encoders.serialization.torch_file import StateDict, read_state_dict
from tcgl_jax.encoders.serialization.torch_names import (
    ARCHITECTURES_BY_STEM,
    BACKBONE_NAME_PATTERN,
    CLASSIFIER_NAMES,
    get_torch_name,
    infer_spec,
)
from tcgl_jax.errors import UserError
from tcgl_jax.utils.paths import parse_local_path

_log = logging.getLogger(__name__)

# By rank. Kernels are [out, in, T, H, W] or [out, in] in PyTorch, and [T, H, W, in, out] or [in, out] in Flax.
_TORCH_TO_FLAX_AXES = {5: (2, 3, 4, 1, 0), 2: (1, 0), 1: (0,)}
_MAX_LOGGED_MODULES = 12


def _find_backbone(source: Path, weights: StateDict, prefix: str | None) -> tuple[str, str]:
    """Returns the prefix of the backbone's tensor names, and the name of its first convolution's kernel."""
    stems_by_prefix = {}
    for name, weight in weights.items():
        is_rgb_3d_kernel = weight.ndim == 5 and weight.shape[1] == 3
        for stem in ARCHITECTURES_BY_STEM:
            if is_rgb_3d_kernel and name.endswith(stem):
                stems_by_prefix[name.removesuffix(stem)] = stem
    if prefix is not None:
        stems_by_prefix = {key: stem for key, stem in stems_by_prefix.items() if key.rstrip(".") == prefix.rstrip(".")}
    if not stems_by_prefix:
        raise UserError(f"{source} holds no C3D, R3D or R(2+1)D network with the names of TCGL, VCOP or torchvision.")
    if len(stems_by_prefix) > 1:
        prefixes = ", ".join(map(repr, stems_by_prefix))
        raise UserError(f"{source} holds several networks. Choose one with --prefix: {prefixes}.")
    return stems_by_prefix.popitem()


def _log_ignored_tensors(names: set[str]) -> None:
    modules = sorted({name.rpartition(".")[0] or name for name in names})
    if len(modules) > _MAX_LOGGED_MODULES:
        modules[_MAX_LOGGED_MODULES:] = ["..."]
    if modules:
        _log.info("Ignored, since they are not part of the encoder: %s", ", ".join(modules))


def _convert_variables(
    source: Path, weights: StateDict, prefix: str, torch_names: dict[tuple[str, ...], str], variable_shapes: Any
) -> Any:
    """Converts PyTorch tensors to Flax variables.

    Args:
        source: The file that `weights` came from, for error messages.
        weights: All tensors in the file.
        prefix: The prefix of the network's tensor names.
        torch_names: The PyTorch name, without `prefix`, for the path of each Flax variable.
        variable_shapes: The Flax variables, as `jax.ShapeDtypeStruct`s.

    Returns:
        A pytree of arrays with the structure of `variable_shapes`.

    Raises:
        UserError: If a tensor is missing, misshapen or not finite, or a backbone tensor has no variable.
    """
    expected_shapes = {}
    for path, variable in flatten_dict(variable_shapes).items():
        torch_shape = tuple(variable.shape[axis] for axis in np.argsort(_TORCH_TO_FLAX_AXES[variable.ndim]))
        expected_shapes[torch_names[path]] = jax.ShapeDtypeStruct(torch_shape, variable.dtype)
    tensors = {
        name: weight
        for name, weight in _strip_prefix(weights, prefix).items()
        if BACKBONE_NAME_PATTERN.match(name) or name in expected_shapes
    }
    require_matching_shapes(source, tensors, expected_shapes)
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise UserError(f"{source}: {name} holds values that are not finite.")
    _log_ignored_tensors(weights.keys() - {prefix + name for name in tensors})
    return unflatten_dict(
        {path: tensors[name].transpose(_TORCH_TO_FLAX_AXES[tensors[name].ndim]) for path, name in torch_names.items()}
    )


def _strip_prefix(weights: StateDict, prefix: str) -> StateDict:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _convert_sports_c3d(source: Path, weights: StateDict, prefix: str, stem: str) -> Encoder:
    width = len(weights[prefix + stem])
    shapes = sports_c3d.get_variable_shapes(width)
    torch_names = {path: get_torch_name(path, "c3d", is_torchvision=False) for path in flatten_dict(shapes)}
    return sports_c3d.SportsC3DEncoder(width, _convert_variables(source, weights, prefix, torch_names, shapes))


def _convert_backbone(source: Path, weights: StateDict, prefix: str, stem: str, input_kind: str | None) -> Encoder:
    is_torchvision = ARCHITECTURES_BY_STEM[stem] == "torchvision"
    if not input_kind and not is_torchvision:
        raise UserError(
            f"{source} does not record its input. Pass --input motion for TCGL's weights, or --input rgb for VCOP's."
        )
    tensors = _strip_prefix(weights, prefix)
    backbone_shapes = {name: tensor.shape for name, tensor in tensors.items() if BACKBONE_NAME_PATTERN.match(name)}
    spec = infer_spec(backbone_shapes, stem, input_kind or "kinetics")
    shapes = dict(spec.get_variable_shapes())
    torch_names = {path: get_torch_name(path, spec.backbone, is_torchvision) for path in flatten_dict(shapes)}

    class_count = 0
    classifier = next((name for name in CLASSIFIER_NAMES if f"{name}.weight" in tensors), None)
    if classifier:
        class_count = len(np.atleast_1d(tensors[f"{classifier}.weight"]))
        shapes["head"] = get_head_shapes(spec.dimensions, class_count)
        torch_names |= {("head", "kernel"): f"{classifier}.weight", ("head", "bias"): f"{classifier}.bias"}
    variables = _convert_variables(source, weights, prefix, torch_names, shapes)
    head = variables.pop("head", {})
    return BackboneEncoder(spec, variables, classes=tuple(map(str, range(class_count))), head=head)


def convert_torch_weights(
    source: Path, weights: StateDict, input_kind: str | None, prefix: str | None = None
) -> Encoder:
    """Converts a state dict to an encoder, with its classifier if it has one.

    Args:
        source: The file that `weights` came from, for error messages.
        weights: The tensors, by dotted name.
        input_kind: See `import_encoder`.
        prefix: See `import_encoder`.

    Returns:
        The encoder. Its classes are named by their indices.

    Raises:
        UserError: If `weights` has no supported network, or any tensor of the backbone does not fit it.
    """
    prefix, stem = _find_backbone(source, weights, prefix)
    is_sports_c3d = f"{prefix}fc6.weight" in weights and f"{prefix}bn1.weight" not in weights
    if not is_sports_c3d:
        return _convert_backbone(source, weights, prefix, stem, input_kind)
    if input_kind:
        raise UserError(f"{source} is the Sports-1M C3D, whose input is known. Omit --input.")
    return _convert_sports_c3d(source, weights, prefix, stem)


def import_encoder(path: str | Path, input_kind: str | None = None, prefix: str | None = None) -> Encoder:
    """Imports an encoder from a PyTorch file. It needs no PyTorch, and runs no code in the file.

    Args:
        path: A `torch.save` file of a TCGL or VCOP backbone, a torchvision video network, or the Sports-1M C3D.
        input_kind: "motion" for TCGL's weights, or "rgb" for VCOP's. The other networks' input is known.
        prefix: The prefix of the network's tensor names, if the file holds several networks.

    Returns:
        The encoder, with its classifier if the file has one.

    Raises:
        UserError: If `input_kind` is invalid, or the file is corrupt or holds no supported network.
    """
    if input_kind not in (None, "motion", "rgb"):
        raise UserError(f"input_kind must be motion or rgb, got {input_kind!r}.")
    source = parse_local_path(path)
    return convert_torch_weights(source, read_state_dict(source), input_kind, prefix)
