"""Imports OpenVINO with telemetry disabled, and converts PyTorch modules to it."""

import os

import torch

os.environ["CI"] = "true"  # Disables the converter's telemetry.

import openvino

compile_model = openvino.compile_model
save_model = openvino.save_model


@torch.no_grad()
def convert_model(model: torch.nn.Module, example_input: torch.Tensor) -> openvino.Model:
    """Converts `model` for the static shape of `example_input`, which lets OpenVINO choose its fastest kernels."""
    program = torch.export.export(model.eval(), (example_input,))
    return openvino.convert_model(program, input=[tuple(example_input.shape)])
