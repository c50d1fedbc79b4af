"""Reads plug-in files into a decoder config. No plug-in code runs here."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from outrider.platform.core.errors import InputError

MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class PluginFile:
    """A plug-in's path and source code. With the source, an actor can run the plug-in on a node that lacks the file."""

    path: str
    source: bytes = field(repr=False)

    @classmethod
    def read(cls, name: str | PurePath) -> "PluginFile":
        try:
            with (path := _path(name, Path())).open("rb") as file:
                source = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            problem = f"Cannot read the plug-in {name}: {getattr(error, 'strerror', error)}. Name a Python file."
            raise InputError(problem, key=("plugins",)) from None
        if len(source) > MAX_BYTES:
            problem = f"The plug-in {name} is over {MAX_BYTES >> 20} MB. Install it as a package, with an entry point."
            raise InputError(problem, key=("plugins",))
        return cls(str(path), source)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()[:16]


def read_plugins(given: object) -> tuple[PluginFile, ...]:
    """Reads the plug-ins from one path or a list of paths. A file that is named twice counts once."""
    items = _listed(given)
    if not all(isinstance(item, str | PurePath | PluginFile) for item in items):
        raise InputError("plugins must be a list of Python files, such as [mine.py].", key=("plugins",))
    plugins = (item if isinstance(item, PluginFile) else PluginFile.read(item) for item in items)
    return tuple({plugin.source: plugin for plugin in plugins}.values())


def resolve_plugin_paths(folder: Path, given: object) -> list[Any]:
    """Resolves relative plug-in paths against `folder` alone, so that code is never picked up from anywhere else."""
    return [str(_path(item, folder)) if isinstance(item, str) else item for item in _listed(given)]


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _path(name: str | PurePath, folder: Path) -> Path:
    return (folder / os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path raises for an unknown user)
