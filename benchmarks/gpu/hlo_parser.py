"""Extracts the kernels of a program that XLA has compiled for a GPU, from its HLO text."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# Groups: the ENTRY keyword, the name, the body.
_COMPUTATION_PATTERN = re.compile(r"^(ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
# Groups: the name, the result type, the opcode, the operands, the attributes.
_INSTRUCTION_PATTERN = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)
# Groups: the element type, the shape, the axes from minor to major.
_ARRAY_TYPE_PATTERN = re.compile(r"(\w+)\[([\d,]*)\](?:\{([\d,]*))?")
_TRIP_COUNT_PATTERN = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_LAYER_NAME_PATTERN = re.compile(r"\w*(?:conv\d|_conv|stem|block|downsample)\w*")

_OPCODES_WITHOUT_KERNEL = "parameter constant bitcast tuple get-tuple-element partition-id opt-barrier".split()
_DTYPE_NAMES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}


class ArrayType(NamedTuple):
    """The type of an HLO array.

    Attributes:
        element_type: HLO's name for the element type, such as "bf16".
        shape: The array's dimensions.
        minor_axis: The axis that is contiguous in memory, or None for a scalar.
    """

    element_type: str
    shape: tuple[int, ...]
    minor_axis: int | None

    @property
    def byte_count(self) -> int:
        """The array's size in bytes."""
        width_match = re.search(r"\d+", self.element_type)
        bits_per_element = int(width_match[0]) if width_match else 8  # A `pred` takes one byte.
        return math.prod(self.shape) * bits_per_element // 8

    @property
    def dtype(self) -> str:
        """NumPy's name for a floating-point element type, or HLO's name for any other."""
        return _DTYPE_NAMES.get(self.element_type, self.element_type)


class Kernel(NamedTuple):
    """An HLO instruction that launches a GPU kernel.

    Attributes:
        operands: The distinct arrays that it reads.
        results: The arrays that it writes, without workspaces.
        attributes: The instruction's text after its operands.
        launch_count: The product of the trip counts of the enclosing loops.
    """

    operands: list[ArrayType]
    results: list[ArrayType]
    attributes: str
    launch_count: int

    @property
    def bytes_moved(self) -> int:
        """The memory traffic if each launch accesses every operand and result once, in full, without a cache."""
        return self.launch_count * sum(array.byte_count for array in self.operands + self.results)

    @property
    def is_convolution(self) -> bool:
        """Whether this is a call of a cuDNN convolution."""
        return self.get_attribute("custom_call_target").startswith("__cudnn$conv")

    @property
    def is_matrix_product(self) -> bool:
        """Whether this is a call of cuBLAS."""
        return self.get_attribute("custom_call_target").startswith("__cublas$")

    def get_attribute(self, name: str) -> str:
        """Returns the unquoted value of the attribute `name`, or "" if it is absent."""
        match = re.search(rf'\b{name}=("[^"]*"|[^\s,]+)', self.attributes)
        return match[1].strip('"') if match else ""


def _parse_array_types(text: str) -> list[ArrayType]:
    array_types = []
    for element_type, dimensions, layout in _ARRAY_TYPE_PATTERN.findall(text):
        shape = tuple(map(int, re.findall(r"\d+", dimensions)))
        minor_axis = int(layout.split(",")[0]) if layout else None
        array_types.append(ArrayType(element_type, shape, minor_axis))
    return array_types


def parse_kernels(hlo_text: str) -> list[Kernel]:
    """Returns the kernels of a compiled module in execution order, including those in loops and calls."""
    bodies = {"ENTRY" if is_entry else name: body for is_entry, name, body in _COMPUTATION_PATTERN.findall(hlo_text)}

    def iterate_kernels(computation: str, launch_count: int) -> Iterator[Kernel]:
        results_by_name: dict[str, list[ArrayType]] = {}
        for name, result_type, opcode, operand_text, attributes in _INSTRUCTION_PATTERN.findall(bodies[computation]):
            results = _parse_array_types(result_type)
            if opcode == "custom-call":
                results = results[:1]  # The others are the library's workspace.
            results_by_name[name] = results
            operand_names = dict.fromkeys(re.findall(r"%[\w.-]+", operand_text))
            operands = [array for operand_name in operand_names for array in results_by_name[operand_name]]
            kernel = Kernel(operands, results, attributes, launch_count)
            if opcode == "while":
                match = _TRIP_COUNT_PATTERN.search(attributes)
                trip_count = int(match[1]) if match else 1
                yield from iterate_kernels(kernel.get_attribute("body"), launch_count * trip_count)
            elif opcode == "call":
                yield from iterate_kernels(kernel.get_attribute("to_apply"), launch_count)
            elif opcode not in _OPCODES_WITHOUT_KERNEL and not opcode.endswith("-done"):
                yield kernel

    return list(iterate_kernels("ENTRY", 1))


def describe_convolution(kernel: Kernel) -> dict[str, Any]:
    """Summarizes a cuDNN convolution.

    Args:
        kernel: A kernel for which `is_convolution` is true.

    Returns:
        The model's `layer`, the training `pass`, the cuDNN `call`, the operands' `dtype` and `layout`, and the input
        and output `channels`.
    """
    # `dim_labels` describes the forward convolution, so this identifies its arrays.
    target = kernel.get_attribute("custom_call_target")
    if target == "__cudnn$convBackwardInput":
        call = "input gradient"
        outputs, weights = kernel.operands[:2]
        (inputs,) = kernel.results
    elif target == "__cudnn$convBackwardFilter":
        call = "kernel gradient"
        inputs, outputs = kernel.operands[:2]
        (weights,) = kernel.results
    else:
        call = "forward"
        inputs, weights = kernel.operands[:2]
        (outputs,) = kernel.results

    input_labels, weight_labels, output_labels = re.split("_|->", kernel.get_attribute("dim_labels"))
    input_channel_axis = input_labels.index("f")
    output_channel_axis = output_labels.index("f")
    channel_axes = (input_channel_axis, weight_labels.index("i"), output_channel_axis)
    is_channels_last = channel_axes == (inputs.minor_axis, weights.minor_axis, outputs.minor_axis)
    op_name = kernel.get_attribute("op_name")
    return {
        "layer": "/".join(_LAYER_NAME_PATTERN.findall(op_name)),
        "pass": "backward" if "transpose(" in op_name else "forward",
        "call": call,
        "dtype": kernel.operands[0].dtype,
        "layout": "channels-last" if is_channels_last else "channels-first",
        "channels": [inputs.shape[input_channel_axis], outputs.shape[output_channel_axis]],
    }
