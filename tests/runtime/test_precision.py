import types

import pytest

from tcgl_jax.config.loading import load_config
from tcgl_jax.runtime import devices, precision
from tcgl_jax.runtime.precision import resolve_compute_dtype
from tcgl_jax.tasks.networks import build_tcgl


@pytest.mark.parametrize(
    ("platform", "compute_capability", "expected_dtype"),
    [
        ("cpu", None, "float32"),
        ("gpu", "6.1", "float32"),
        ("gpu", "7.5", "float16"),
        ("gpu", "8.0", "bfloat16"),
        ("gpu", "12.0", "bfloat16"),
        ("gpu", "gfx942", "bfloat16"),
        ("tpu", None, "bfloat16"),
    ],
)
def test_resolve_compute_dtype_depends_on_device(platform, compute_capability, expected_dtype, monkeypatch):
    device = types.SimpleNamespace(platform=platform)
    if compute_capability:
        device.compute_capability = compute_capability
    monkeypatch.setattr(devices, "_compile_only_devices", [device])

    assert resolve_compute_dtype("auto", is_memory_bound=True) == expected_dtype
    expected_wide_range_dtype = "float32" if expected_dtype == "float16" else expected_dtype
    assert resolve_compute_dtype("auto", overflows_float16=True, is_memory_bound=True) == expected_wide_range_dtype
    assert resolve_compute_dtype("float16") == "float16"


@pytest.mark.parametrize(
    ("has_bfloat16", "config_name", "expected_dtype"),
    [(True, "pretrain_paper", "bfloat16"), (True, "pretrain_cpu", "float32"), (False, "pretrain_paper", "float32")],
)
def test_cpu_uses_bfloat16_only_for_wide_networks(has_bfloat16, config_name, expected_dtype, monkeypatch):
    monkeypatch.setattr(precision, "__cpu_features__", {"AVX512BF16": has_bfloat16})
    assert build_tcgl(load_config(config_name)).dtype == expected_dtype
