"""Converts a config to the form that a run stores, and compares it with the stored config of any version."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from tcgl_jax.config.keys import KEYS
from tcgl_jax.config.loading import flatten_config, get_legacy_defaults, unflatten_config


def to_stored_config(config: ConfigDict, keys: Sequence[str]) -> dict[str, Any]:
    """Returns the part of a config that a run stores in `config.json` and in its checkpoints.

    Args:
        config: The full config.
        keys: The dotted keys and whole sections to include.

    Returns:
        Nested dictionaries of JSON values, so tuples have become lists.
    """
    values = flatten_config(json.loads(config.to_json()))
    section_prefixes = tuple(f"{key}." for key in keys)
    selected_values = {
        name: value for name, value in values.items() if name in keys or name.startswith(section_prefixes)
    }
    return unflatten_config(selected_values)


def list_incompatible_changes(previous_config: Mapping[str, Any], current_config: Mapping[str, Any]) -> list[str]:
    """Lists the config changes that prevent a run from resuming.

    Args:
        previous_config: The stored config of the run. Keys that its version lacked take their legacy defaults.
        current_config: The config to resume with, from `to_stored_config`.

    Returns:
        A description of each changed key whose spec does not have `can_change`.
    """
    legacy_defaults = json.loads(json.dumps(get_legacy_defaults()))  # Converts tuples to lists, as storing does.
    previous_values = legacy_defaults | flatten_config(previous_config)
    return [
        f"{name} was {previous_values[name]!r} and is now {value!r}"
        for name, value in flatten_config(current_config).items()
        if previous_values[name] != value and not KEYS[name].can_change
    ]
