"""Loads a config by name or path, and applies command-line overrides to it."""

import ast
import copy
import difflib
import importlib.util
import json
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from tcgl_jax.config.keys import KEYS
from tcgl_jax.errors import UserError
from tcgl_jax.utils.paths import parse_local_or_gcs_path, parse_local_path

_PACKAGED_DIRECTORY = Path(importlib.util.find_spec("tcgl_jax.configs").origin).parent  # type: ignore[arg-type, union-attr]
PACKAGED_CONFIG_NAMES = sorted(path.stem for path in _PACKAGED_DIRECTORY.glob("[!_]*.py") if path.stem != "defaults")

_OVERRIDE_PREFIX = "--config."
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", tuple: "a list such as 1,1,1,1"}


def get_defaults() -> dict[str, Any]:
    """Returns the default value of every key, by dotted name."""
    return {name: spec.default for name, spec in KEYS.items()}


def get_legacy_defaults() -> dict[str, Any]:
    """Returns, by dotted name, the value that each key had in a stored run that does not record it."""
    return {name: spec.default if spec.legacy_default is None else spec.legacy_default for name, spec in KEYS.items()}


def _find_config_file(name: str | Path) -> Path:
    """Returns the path of a packaged config, a Python file or a run's `config.json`."""
    if str(name) in PACKAGED_CONFIG_NAMES:
        return _PACKAGED_DIRECTORY / f"{name}.py"
    path = parse_local_or_gcs_path(name) if str(name).endswith(".json") else parse_local_path(name)
    if not path.is_file():
        raise UserError(f"No config {str(name)!r}. Give a Python file or one of: {', '.join(PACKAGED_CONFIG_NAMES)}.")
    return path


def _read_config_file(path: Path) -> ConfigDict:
    """Returns the config that a Python file defines, or the one that a run recorded in its `config.json`."""
    try:
        if path.suffix == ".json":
            stored_values = flatten_config(json.loads(path.read_bytes()))
            return ConfigDict(unflatten_config(get_legacy_defaults() | stored_values)).lock()
        return runpy.run_path(str(path))["get_config"]().lock()
    except Exception as error:  # The file is the user's code or data, so it can raise anything.
        expected = "be a run's config.json" if path.suffix == ".json" else "define get_config(), returning a ConfigDict"
        raise UserError(f"{path} must {expected}. It raised {error!r}") from error


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config and applies overrides. Keys that the config does not set take their defaults.

    Args:
        name: The name of a packaged config, the path of a Python file that defines `get_config()`, or the path of a
            run's `config.json`.
        overrides: New values by dotted key. Strings are parsed as the key's type, as in `{"train.steps": "10"}`.

    Returns:
        A locked config that has every key.

    Raises:
        UserError: If the file is missing or invalid, a key is unknown, or a value does not have its key's type.
    """
    overrides = overrides or {}
    config = _read_config_file(_find_config_file(name))
    file_values = flatten_config(config.to_dict())
    require_known_keys([*file_values, *overrides])
    defaults = get_defaults()
    converted_values = {
        key: _parse_value(key, str(value))
        for key, value in file_values.items()
        if value is not None and type(value) is not type(defaults[key])
    }
    # Rebuilding would drop any field references, so a complete and correctly typed config is used as it is.
    if converted_values or file_values.keys() != defaults.keys():
        config = ConfigDict(unflatten_config(defaults | file_values | converted_values)).lock()
    for key, value in overrides.items():
        config.update_from_flattened_dict({key: _parse_value(key, str(value))})
    return config


def to_config(config: ConfigDict | str | Path) -> ConfigDict:
    """Returns a copy of `config` if it is a `ConfigDict`, and otherwise loads it by name or path."""
    return copy.deepcopy(config) if isinstance(config, ConfigDict) else load_config(config)


def replace_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with new `values`, which are given by dotted key."""
    new_config = copy.deepcopy(config)
    new_config.update_from_flattened_dict(dict(values))
    return new_config


def require_known_keys(names: Iterable[str]) -> None:
    """Checks that every one of the dotted `names` is a config key.

    Raises:
        UserError: For the first unknown name. The message suggests the most similar key.
    """
    for name in names:
        if name not in KEYS:
            closest_name = difflib.get_close_matches(str(name), KEYS, n=1, cutoff=0)[0]
            raise UserError(f"There is no config key {name!r}. Did you mean {closest_name!r}?")


def parse_overrides(arguments: Iterable[str]) -> dict[str, str]:
    """Parses config overrides from a command line.

    Args:
        arguments: Arguments of the form `--config.KEY=VALUE`, or `--config.KEY` followed by `VALUE`.

    Returns:
        The unparsed values by dotted key.

    Raises:
        UserError: If an argument has another form.
    """
    overrides = {}
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        flag, equals_sign, value = argument.partition("=")
        if not equals_sign:
            value = next(remaining_arguments, "")
        has_value = bool(equals_sign or value)
        if not flag.startswith(_OVERRIDE_PREFIX) or not has_value:
            raise UserError(f"Cannot understand {argument!r}. Config overrides have the form --config.KEY=VALUE.")
        overrides[flag.removeprefix(_OVERRIDE_PREFIX)] = value
    return overrides


def flatten_config(nested_values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of `nested_values` by dotted key, with `prefix` before each key."""
    flat_values: dict[str, Any] = {}
    for key, value in nested_values.items():
        if isinstance(value, Mapping):
            flat_values |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat_values[prefix + key] = value
    return flat_values


def unflatten_config(flat_values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns nested dictionaries from values by dotted key. This is the inverse of `flatten_config`."""
    nested_values: dict[str, Any] = {}
    for name, value in flat_values.items():
        *section_names, key = name.split(".")
        section = nested_values
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[key] = value
    return nested_values


def _parse_value(key: str, text: str) -> Any:
    """Returns `text` converted to the type of the default value of `key`."""
    value_type = type(KEYS[key].default)
    try:
        if value_type is bool:
            return _BOOLEANS[text.lower()]
        if value_type is tuple:
            return tuple(ast.literal_eval(f"[{text.strip('()[] ')}]"))
        return value_type(text)
    except (KeyError, ValueError, SyntaxError, TypeError):
        raise UserError(f"{key} must be {_TYPE_DESCRIPTIONS[value_type]}, got {text!r}.") from None
