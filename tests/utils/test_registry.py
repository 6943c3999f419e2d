"""Tests for the registry of named implementations."""

import importlib
import sys

import pytest

from tcgl_jax import UserError

PACKAGE_NAME = "example_plugins"
PACKAGE_SOURCE = """
from tcgl_jax.utils.registry import Registry

REGISTRY = Registry("model.backbone", __name__)
"""


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """Yields the registry of a temporary package whose modules register `resnet` and `c3d`, in that order."""
    package_directory = tmp_path / PACKAGE_NAME
    package_directory.mkdir()
    (package_directory / "__init__.py").write_text(PACKAGE_SOURCE)
    (package_directory / "first.py").write_text("from . import REGISTRY\nREGISTRY.register('resnet', 1)")
    (package_directory / "second.py").write_text("from . import REGISTRY\nREGISTRY.register('c3d', 2)")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(PACKAGE_NAME).REGISTRY
    for name in (PACKAGE_NAME, f"{PACKAGE_NAME}.first", f"{PACKAGE_NAME}.second"):
        sys.modules.pop(name, None)


def test_registry_imports_modules_on_first_lookup(registry):
    assert f"{PACKAGE_NAME}.first" not in sys.modules
    assert registry.get_entry("resnet") == 1


def test_registry_lists_entries_alphabetically(registry):
    registry.register("custom", 3)
    assert list(registry.get_entries().items()) == [("c3d", 2), ("custom", 3), ("resnet", 1)]


def test_registry_rejects_unknown_name(registry):
    with pytest.raises(UserError, match=r"model\.backbone must be one of c3d, resnet, got 'vit'"):
        registry.get_entry("vit")


def test_registry_replaces_user_entry(registry):
    registry.register("custom", 3)
    registry.register("custom", 4)
    assert registry.get_entry("custom") == 4
    registry.register("custom", 5)
    assert registry.get_entry("custom") == 5


@pytest.mark.parametrize("is_populated", [False, True])
def test_registry_rejects_name_of_imported_builtin(registry, is_populated):
    importlib.import_module(f"{PACKAGE_NAME}.first")
    if is_populated:
        registry.get_entries()
    with pytest.raises(UserError, match=r"model\.backbone='resnet' is already registered as a built-in"):
        registry.register("resnet", 3)
    assert registry.get_entry("resnet") == 1


def test_registry_rejects_builtin_name_registered_before_import(registry):
    registry.register("resnet", 3)
    with pytest.raises(UserError, match=r"model\.backbone='resnet' is already registered as a built-in"):
        registry.get_entry("resnet")
