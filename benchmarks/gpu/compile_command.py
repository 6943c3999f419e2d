"""Compiles a config's step for a GPU, without needing one. The results are the compiler's estimates, per device.

    python -m benchmarks compile --gpu t4 --config pretrain --config.model.backbone=c3d
    python -m benchmarks compile --gpu h100 --config retrieval --config.encoder=xclip

For a config that trains no backbone, it compiles one batch of the encoder's inference. `pretrain` uses the network
size that it would choose for a large collection.
"""

# JAX must be imported only after `create_compile_only_devices`, so the functions here import what depends on it.

import argparse
import collections
import json
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
from ml_collections import ConfigDict

from benchmarks.gpu.compile_targets import GPU_SPECS, create_compile_only_devices
from benchmarks.gpu.hlo_parser import describe_convolution, parse_kernels
from tcgl_jax.cli.console import console_context
from tcgl_jax.config.loading import load_config, parse_overrides
from tcgl_jax.errors import UserError

_MAX_DEVICE_COUNT = 64


class _InterceptedCallError(Exception):
    """Aborts a `NetworkJit` call before it runs. `args` holds the `NetworkJit` and the call's arguments."""


def _compile_inference(config: ConfigDict, device: Any) -> Any:
    """Returns the executable with which `config.encoder` encodes one batch on `device`."""
    import jax

    from tcgl_jax.encoders.loading import load_encoder
    from tcgl_jax.encoders.network import NetworkEncoder
    from tcgl_jax.runtime.compilation import NetworkJit, compile_without_autotuning

    def intercept_call(*arguments: Any) -> None:
        raise _InterceptedCallError(*arguments)

    def to_abstract_array(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.sharding.SingleDeviceSharding(device))

    encoder = load_encoder(config.encoder, config.dtype)
    if not isinstance(encoder, NetworkEncoder):
        raise UserError(f"encoder must be a single network, got {config.encoder!r}. Compile each network separately.")
    sampling_spec = encoder.get_video_sampling_spec()
    frame_count = encoder.frame_slice.stop or sampling_spec.sampler.frame_count
    clips = np.zeros((encoder.batch_size, frame_count, sampling_spec.crop_size, sampling_spec.crop_size, 3), np.uint8)
    try:
        with mock.patch.object(NetworkJit, "__call__", intercept_call):
            encoder.encode(clips[:, encoder.frame_slice])
    except _InterceptedCallError as call:
        network, *arguments = call.args
    return compile_without_autotuning(network.lower(*jax.tree.map(to_abstract_array, arguments)))


def _compile_step(config: ConfigDict, target_devices: Sequence[Any]) -> tuple[ConfigDict, Any]:
    """Returns the resolved config, and the executable of its training step or its encoder's inference."""
    from tcgl_jax.runtime import devices
    from tcgl_jax.tasks.memory_check import fit_to_memory
    from tcgl_jax.tasks.registry import get_task, validate_config
    from tcgl_jax.tasks.sizing import resolve_network_size

    validate_config(config, len(target_devices))
    task = get_task(config.task)
    if not task.trains_backbone:
        if not config.encoder:
            raise UserError(f"The {config.task} task trains no backbone, so it requires --config.encoder.")
        devices.set_compile_only_devices(target_devices)
        return config, _compile_inference(config, target_devices[0])
    config, _ = task.adopt_encoder(config)  # Loads any initial weights, which needs a real device.
    devices.set_compile_only_devices(target_devices)
    return fit_to_memory(resolve_network_size(config, video_count=sys.maxsize), task.lower_step)


def _analyze_executable(executable: Any) -> dict[str, Any]:
    from tcgl_jax.runtime import memory

    kernels = parse_kernels(executable.as_text())
    convolutions = [kernel for kernel in kernels if kernel.is_convolution]
    matrix_products = [kernel for kernel in kernels if kernel.is_matrix_product]
    other_backbone_kernels = [
        kernel for kernel in kernels if "backbone" in kernel.get_attribute("op_name") and not kernel.is_convolution
    ]
    return {
        "peak_bytes": memory.estimate_peak_bytes(executable),
        "bytes_moved": sum(kernel.bytes_moved for kernel in kernels),
        "bytes_in_convolutions": sum(kernel.bytes_moved for kernel in convolutions),
        "bytes_between_convolutions": sum(kernel.bytes_moved for kernel in other_backbone_kernels),
        "matrix_products": collections.Counter(kernel.operands[0].dtype for kernel in matrix_products),
        "convolutions": [describe_convolution(kernel) for kernel in convolutions],
    }


def _format_report(report: dict[str, Any]) -> str:
    lines = [f"Compiled, not run, for {report['devices']} x {report['gpu']}."]
    lines += [f"{name:<28}{value / 1e9:6.2f} GB" for name, value in report.items() if "bytes" in name]
    lines += [f"{count} matrix products in {dtype}" for dtype, count in report["matrix_products"].items()]
    if report["convolutions"]:
        lines += ["", f"{'Convolution':<42}{'Pass':<10}{'cuDNN call':<17}{'Type':<10}{'Layout':<16}Channels"]
        row_template = "{layer:<42}{pass:<10}{call:<17}{dtype:<10}{layout:<16}{channels[0]} to {channels[1]}"
        lines += [row_template.format(**convolution) for convolution in report["convolutions"]]
    return "\n".join(lines)


def main(argv: Sequence[str]) -> None:
    """Compiles the config that `argv` names, and prints its memory use, memory traffic and convolutions."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks compile",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", required=True, choices=GPU_SPECS)
    parser.add_argument("--config", default="pretrain", help="override its keys with --config.KEY=VALUE")
    parser.add_argument("--devices", type=int, default=1, help="the number of GPUs that share the batch")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    args, override_flags = parser.parse_known_args(argv)
    with console_context():
        # Validation requires a data source, though none is read.
        config = load_config(args.config, {"data.generated_videos": 1} | parse_overrides(override_flags))
        if not 1 <= args.devices <= _MAX_DEVICE_COUNT:
            raise UserError(f"--devices must be from 1 to {_MAX_DEVICE_COUNT}, got {args.devices}.")
        config, executable = _compile_step(config, create_compile_only_devices(args.gpu, args.devices))
        report = {
            "gpu": GPU_SPECS[args.gpu].name,
            "devices": args.devices,
            "rematerialised": config.train.rematerialise,
            **_analyze_executable(executable),
        }
        print(json.dumps(report) if args.json else _format_report(report))
