"""The PyTorch names of a backbone's variables, in the TCGL and VCOP repositories and in torchvision."""

import re

from tcgl_jax.data_pipelines.video.formats import ClipFormat
from tcgl_jax.encoders.spec import EncoderSpec

# The name of the first convolution's kernel, which identifies the architecture or, for torchvision, the family.
ARCHITECTURES_BY_STEM = {
    "conv1.temporal_spatial_conv.weight": "r3d",
    "conv1.spatial_conv.weight": "r2plus1d",
    "conv1.weight": "c3d",
    "stem.0.weight": "torchvision",
}
BACKBONE_NAME_PATTERN = re.compile(r"(conv\d[a-z]?|bn\d[a-z]?|layer\d|stem)\.")
CLASSIFIER_NAMES = ("linear", "fc")

_TORCH_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_TORCHVISION_BLOCK_LAYERS = {
    "conv1": "conv1.0",
    "bn1": "conv1.1",
    "conv2": "conv2.0",
    "bn2": "conv2.1",
    "downsampleconv": "downsample.0",
    "downsamplebn": "downsample.1",
}
# The layers of a factorized (2+1)D convolution, which torchvision stores as an `nn.Sequential`.
_TORCHVISION_FACTORIZED_LAYERS = {".spatial_conv": ".0", ".bn": ".1", ".temporal_conv": ".3"}
_TORCHVISION_FRAME_RATE = 15.0
_TORCHVISION_WIDTH = 64


def _get_tcgl_module_name(module: str, backbone: str) -> str:
    def rename_block(match: re.Match[str]) -> str:
        """TCGL stores a stage's first block as an attribute, and the others in a list."""
        block_number = int(match[1])
        return ".block1" if block_number == 1 else f".blocks.{block_number - 2}"

    module = re.sub(r"_block(\d+)", rename_block, module)
    is_convolution = re.search(r"(^|\.)(conv\d|downsampleconv)$", module)
    return f"{module}.temporal_spatial_conv" if backbone == "r3d" and is_convolution else module


def _get_torchvision_module_name(module: str, is_factorized: bool) -> str:
    if match := re.fullmatch(r"conv(\d)_block(\d+)\.(\w+)(\.\w+)?", module):
        stage, block, layer, sublayer = match.groups()
        layer_name = _TORCHVISION_BLOCK_LAYERS[layer] + _TORCHVISION_FACTORIZED_LAYERS.get(sublayer, "")
        return f"layer{int(stage) - 1}.{int(block) - 1}.{layer_name}"
    if module == "bn1":
        return "stem.4" if is_factorized else "stem.1"
    return "stem" + _TORCHVISION_FACTORIZED_LAYERS.get(module.removeprefix("conv1"), ".0")


def get_torch_name(path: tuple[str, ...], backbone: str, is_torchvision: bool) -> str:
    """Returns the name of a backbone's variable in a PyTorch state dict.

    Args:
        path: The variable's path in Flax, such as ("params", "conv1", "kernel").
        backbone: The backbone's registered name.
        is_torchvision: Whether to use torchvision's names rather than those of TCGL and VCOP.
    """
    _collection, *module_path, leaf = path
    module = ".".join(module_path)
    if is_torchvision:
        module = _get_torchvision_module_name(module, is_factorized=backbone != "r3d")
    else:
        module = _get_tcgl_module_name(module, backbone)
    return f"{module}.{_TORCH_LEAF_NAMES[leaf]}"


def _count_blocks(shapes: dict[str, tuple[int, ...]], block_pattern: str) -> int:
    """Counts a stage's blocks as at least 1, so that a missing stage is an error rather than a smaller network."""
    matches = [re.match(block_pattern, name) for name in shapes]
    return max(1, len({match[0] for match in matches if match}))


def infer_spec(shapes: dict[str, tuple[int, ...]], stem: str, input_kind: str) -> EncoderSpec:
    """Infers the architecture of a PyTorch backbone. The caller must verify that every weight fits it.

    Args:
        shapes: The shapes of the backbone's tensors, by PyTorch name.
        stem: The key of `ARCHITECTURES_BY_STEM` that is in `shapes`.
        input_kind: The value of `clip.input`.

    Returns:
        The spec, with the clip format that these networks were trained on.
    """
    backbone = ARCHITECTURES_BY_STEM[stem]
    width, _, stem_kernel_frames, _, _ = shapes[stem]
    if backbone == "torchvision":
        backbone = "r3d"
        if stem_kernel_frames == 1:
            backbone = "r2plus1d_torchvision"
            width = shapes.get("stem.3.weight", (_TORCHVISION_WIDTH,))[0]
        block_patterns = [rf"layer{stage}\.\d+" for stage in (1, 2, 3, 4)]
        frame_rate = _TORCHVISION_FRAME_RATE
    else:
        width = shapes.get("bn1.weight", (width,))[0]
        block_patterns = [rf"conv{stage}\.(block1|blocks\.\d+)" for stage in (2, 3, 4, 5)]
        frame_rate = 0.0
    depth = tuple(_count_blocks(shapes, pattern) for pattern in block_patterns)
    clip = ClipFormat(frames=16, size=112, input=input_kind, frame_rate=frame_rate, short_side=128, squash_width=171)
    return EncoderSpec(backbone, width, depth, clip)
