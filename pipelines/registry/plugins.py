"""Imports plug-ins and records what each one declares, so that a plug-in that fails leaves nothing registered."""

import hashlib
import linecache
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata, util
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from outrider.platform.core import errors
from outrider.platform.core.errors import PLUGIN_MODULE, InputError, first_line
from outrider.platform.settings.plugin_files import PluginFile

log = logging.getLogger(__name__)

ENTRY_POINTS = "outrider.plugins"


class _Entry(NamedTuple):
    """One name that a plug-in added to a registry, with the value that it replaced."""

    registry: dict[str, Any]
    name: str
    value: Any
    replaced: Any


@dataclass(eq=False)
class _ImportedPlugin:
    """The result of importing one plug-in."""

    label: str
    package: str
    entries: list[_Entry] = field(default_factory=list)
    error: str | None = None

    def declares(self, registry: dict[str, Any], name: str) -> bool:
        return any(entry.registry is registry and entry.name == name for entry in self.entries)


_lock = threading.RLock()
_files: dict[PluginFile, _ImportedPlugin] = {}
_packages: list[_ImportedPlugin] = []
_importing: list[_ImportedPlugin] = []
_errors: dict[str, list[str]] = {}  # under the keys "packages" and "files"
_warned: set[str] = set()


def declare(registry: dict[str, Any], name: str, value: Any, what: str) -> None:
    """Adds a name to a registry. A plug-in may replace another plug-in's name, but never a built-in name."""
    is_replaceable = _importing and any(plugin.declares(registry, name) for plugin in (*_files.values(), *_packages))
    if name in registry and not is_replaceable:
        raise ValueError(f"There is already a {what} named {name!r}.")
    if _importing:
        _importing[-1].entries.append(_Entry(registry, name, value, registry.get(name)))
    registry[name] = value


def install_files(plugins: Sequence[PluginFile]) -> None:
    """Registers what these files declare. Each distinct source is run only once in a process."""
    with _lock:
        _errors["files"] = messages = []
        for index, plugin in enumerate(plugins):
            if plugin not in _files:
                module = f"{PLUGIN_MODULE}{plugin.digest}"
                _files[plugin] = _import(_ImportedPlugin(plugin.path, module), partial(_execute, plugin, module))
            if _files[plugin].error:
                _withdraw(plugin.path)
            messages += _activate(_files[plugin], [_files[earlier] for earlier in plugins[:index]])


def install_packages() -> None:
    """Imports the installed packages' entry points, once in a process."""
    with _lock:
        if "packages" in _errors:
            return
        _errors["packages"] = messages = []
        for point in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda point: point.name):
            imported = _import(_ImportedPlugin(point.module, point.module.partition(".")[0]), point.load)
            messages += _activate(imported, _packages)
            _packages.append(imported)


def import_errors() -> list[str]:
    """Why plug-ins failed: the installed packages, and the files of the latest `install_files`."""
    return [message for messages in _errors.values() for message in messages]


def warn_of_import_errors() -> None:
    """Logs each import error once, for a command that can go on without those plug-ins."""
    for message in import_errors():
        if message not in _warned:
            _warned.add(message)
            log.warning("%s Going on without it.", message)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for an unknown name. If a plug-in failed to import, that is a likelier cause than a typo."""
    if broken := import_errors():
        return InputError(f"Unknown {kind} {name!r}. {' '.join(broken)}", key=(name,))
    return errors.unknown_name_error(kind, name, known, listed_by="outrider methods")


def package_digests(names: Collection[str]) -> dict[str, str]:
    """A hash of the source of each installed package that declares one of these names."""
    digests = {}
    for imported in _packages:
        if any(entry.name in names for entry in imported.entries):
            module = sys.modules[imported.package]
            files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
            sources = (file.read_bytes() for file in files or [Path(str(module.__file__))])
            digests[imported.package] = hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]
    return digests


def _import(imported: _ImportedPlugin, load: Callable[[], object]) -> _ImportedPlugin:
    """Runs a plug-in and records its declarations. The registries are left as they were."""
    _importing.append(imported)
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results
            load()
    except (Exception, SystemExit) as error:
        imported.error = _explain(error, imported)
    finally:
        _importing.pop()
        for registry, name, _, replaced in reversed(imported.entries):
            if replaced is None:
                del registry[name]
            else:
                registry[name] = replaced
    if imported.error:
        imported.entries.clear()
    return imported


def _activate(imported: _ImportedPlugin, earlier: Sequence[_ImportedPlugin]) -> list[str]:
    """Adds a plug-in's declarations to the registries. Returns the errors that prevent this."""
    for registry, name, *_ in imported.entries:
        if clash := next((other for other in earlier if other.declares(registry, name)), None):
            return [f"The plug-in {imported.label} declares {name!r}, and so does {clash.label}. Rename one."]
    for registry, name, value, _ in imported.entries:
        registry[name] = value
    return [imported.error] if imported.error else []


def _withdraw(path: str) -> None:
    """Unregisters what earlier versions of a file declared, so that they cannot run in place of a broken version."""
    entries = (entry for imported in _files.values() if imported.label == path for entry in imported.entries)
    for registry, name, value, _ in entries:
        if registry.get(name) is value:
            del registry[name]


def _execute(plugin: PluginFile, name: str) -> None:
    try:
        text = util.decode_source(plugin.source)
    except (SyntaxError, UnicodeDecodeError):
        raise UnicodeError("it is not in UTF-8, nor in an encoding that it declares. Save it as UTF-8") from None
    if not text.strip():
        raise EOFError("it is empty")
    code, lines = compile(plugin.source, plugin.path, "exec", dont_inherit=True), text.splitlines(keepends=True)
    linecache.cache[plugin.path] = len(plugin.source), None, lines, plugin.path  # for a node that lacks the file
    module = sys.modules[name] = ModuleType(name)  # dataclasses look the module up by name
    module.__file__ = plugin.path
    exec(code, vars(module))


def _explain(error: BaseException, imported: _ImportedPlugin) -> str:
    places = [
        f"{frame.f_code.co_filename}, line {line},"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == imported.package
    ]
    cause = first_line(error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places, cause = [f"{error.filename}, line {error.lineno},"], error.msg
    where = places[-1] if places else imported.label
    return f"The plug-in {where} failed to import: {type(error).__name__}: {cause.rstrip('.')}."
