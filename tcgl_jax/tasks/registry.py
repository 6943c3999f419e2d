"""The registry of tasks, from which the config key `task` selects."""

from typing import Any

from ml_collections import ConfigDict

from tcgl_jax.tasks.base import Task
from tcgl_jax.utils.registry import Registry

_TASKS = Registry[Task[Any]]("task", "tcgl_jax.tasks.builtin")


def register_task(name: str, task: Task[Any]) -> None:
    """Makes a task available as `--config.task=NAME`.

    Call it in a module of `tcgl_jax.tasks.builtin`, or in your own module before running the config.

    Args:
        name: The value of `config.task` that selects the task.
        task: An instance of a `Task` subclass.

    Raises:
        UserError: If `name` is that of a built-in task. Any other name can be registered again.
    """
    _TASKS.register(name, task)


def get_task(name: str) -> Task[Any]:
    """Returns the task registered under `name`.

    Raises:
        UserError: If there is none. The message lists the registered tasks.
    """
    return _TASKS.get_entry(name)


def validate_config(config: ConfigDict, device_count: int) -> None:
    """Checks that the task that `config` names can run it on `device_count` devices.

    Raises:
        UserError: For the first invalid key.
    """
    get_task(config.task).validate_config(config, device_count)
