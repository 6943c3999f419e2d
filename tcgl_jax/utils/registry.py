"""A mapping from names to implementations, which the modules of a package populate on import."""

import importlib
import pkgutil
import traceback

from tcgl_jax.errors import UserError


class Registry[T]:
    """Named implementations of one interface, such as backbones, encoders or tasks.

    The first lookup imports every module of `package`, so adding an entry takes one new file and no other edit.

    Args:
        parameter: The config key or argument that selects an entry. Error messages name it.
        package: The package whose modules register the built-in entries.
    """

    def __init__(self, parameter: str, package: str) -> None:
        self._parameter = parameter
        self._package = package
        self._entries: dict[str, T] = {}
        # The library module that registered each name, or None if user code did.
        self._builtin_modules: dict[str, str | None] = {}
        self._is_populated = False

    def _find_registering_module(self) -> str | None:
        """Returns the name of the module whose top-level code is running, or None if it is user code."""
        library_name, _, _ = self._package.partition(".")
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "<module>":
                module_name = frame.f_globals.get("__name__", "")
                return module_name if module_name.startswith(f"{library_name}.") else None
        return None

    def register(self, name: str, entry: T) -> None:
        """Adds `entry` under `name`.

        It replaces a user's earlier entry of that name, so that a config file or a notebook cell can run repeatedly.

        Raises:
            UserError: If `name` belongs to a built-in entry. If that entry's module is not imported yet, its import
                raises the error instead, at the latest during the first lookup.
        """
        if name in self._entries and self._entries[name] is entry:
            return
        module_name = self._find_registering_module()
        if self._builtin_modules.setdefault(name, module_name) != module_name:
            raise UserError(f"{self._parameter}={name!r} is already registered as a built-in. Choose another name.")
        self._entries[name] = entry

    def get_entries(self) -> dict[str, T]:
        """Returns all entries by name, in alphabetical order."""
        if not self._is_populated:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._is_populated = True
        return {name: self._entries[name] for name in sorted(self._entries)}

    def get_entry(self, name: str) -> T:
        """Returns the entry registered under `name`.

        Raises:
            UserError: If there is none. The message lists the registered names.
        """
        entries = self.get_entries()
        if name not in entries:
            raise UserError(f"{self._parameter} must be one of {', '.join(entries)}, got {name!r}.")
        return entries[name]
