"""Runs plug-ins, and keeps track of what each declares, so that one that fails leaves nothing behind."""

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
    registry: dict[str, Any]
    name: str
    value: Any
    replaced: Any


@dataclass(eq=False)
class _ImportedPlugin:
    """What came of importing one plug-in."""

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
_errors: dict[str, list[str]] = {}  # of the packages, and of the files that were last installed
_warned: set[str] = set()


def declare(registry: dict[str, Any], name: str, value: Any, what: str) -> None:
    """A plug-in may take a name from another, such as its own earlier version, but never from outrider."""
    yields = _importing and any(run.declares(registry, name) for run in (*_files.values(), *_packages))
    if name in registry and not yields:
        raise ValueError(f"There is already a {what} named {name!r}.")
    if _importing:
        _importing[-1].entries.append(_Entry(registry, name, value, registry.get(name)))
    registry[name] = value


def install_files(plugins: Sequence[PluginFile]) -> None:
    """Makes their names mean what they declare. Each source is run once in a process."""
    with _lock:
        _errors["files"] = faults = []
        for index, plugin in enumerate(plugins):
            if plugin not in _files:
                module = f"{PLUGIN_MODULE}{plugin.digest}"
                _files[plugin] = _import(_ImportedPlugin(plugin.path, module), partial(_execute, plugin, module))
            if _files[plugin].error:
                _withdraw(plugin.path)
            faults += _activate(_files[plugin], [_files[earlier] for earlier in plugins[:index]])


def install_packages() -> None:
    """Imports the installed entry points, once."""
    with _lock:
        if "packages" in _errors:
            return
        _errors["packages"] = faults = []
        for point in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda point: point.name):
            run = _import(_ImportedPlugin(point.module, point.module.partition(".")[0]), point.load)
            faults += _activate(run, _packages)
            _packages.append(run)


def import_errors() -> list[str]:
    return [fault for own in _errors.values() for fault in own]


def warn_of_import_errors() -> None:
    """For when the work can go on without them."""
    for fault in import_errors():
        if fault not in _warned:
            _warned.add(fault)
            log.warning("%s Going on without it.", fault)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """A plug-in that failed is the likelier cause than a slip."""
    if broken := import_errors():
        return InputError(f"Unknown {kind} {name!r}. {' '.join(broken)}", key=(name,))
    return errors.unknown_name_error(kind, name, known, listed_by="outrider methods")


def package_digests(names: Collection[str]) -> dict[str, str]:
    """Of the source of each installed package that declares one of these names."""
    digests = {}
    for run in _packages:
        if any(entry.name in names for entry in run.entries):
            module = sys.modules[run.package]
            files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
            sources = (file.read_bytes() for file in files or [Path(str(module.__file__))])
            digests[run.package] = hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]
    return digests


def _import(run: _ImportedPlugin, load: Callable[[], object]) -> _ImportedPlugin:
    """It leaves the registries as they were."""
    _importing.append(run)
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results
            load()
    except (Exception, SystemExit) as error:
        run.error = _explain(error, run)
    finally:
        _importing.pop()
        for registry, name, _, replaced in reversed(run.entries):
            if replaced is None:
                del registry[name]
            else:
                registry[name] = replaced
    if run.error:
        run.entries.clear()
    return run


def _activate(run: _ImportedPlugin, earlier: Sequence[_ImportedPlugin]) -> list[str]:
    """Returns the reason, if it cannot be."""
    for registry, name, *_ in run.entries:
        if rival := next((other for other in earlier if other.declares(registry, name)), None):
            return [f"The plug-in {run.label} declares {name!r}, and so does {rival.label}. Rename one."]
    for registry, name, value, _ in run.entries:
        registry[name] = value
    return [run.error] if run.error else []


def _withdraw(path: str) -> None:
    """What earlier versions of the file declared must not pass for the one that failed."""
    for registry, name, value, _ in (entry for run in _files.values() if run.label == path for entry in run.entries):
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
    linecache.cache[plugin.path] = len(plugin.source), None, lines, plugin.path  # for tracebacks where it is absent
    module = sys.modules[name] = ModuleType(name)  # where a dataclass will look for it
    module.__file__ = plugin.path
    exec(code, vars(module))


def _explain(error: BaseException, run: _ImportedPlugin) -> str:
    places = [
        f"{frame.f_code.co_filename}, line {line},"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == run.package
    ]
    cause = first_line(error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places, cause = [f"{error.filename}, line {error.lineno},"], error.msg
    where = places[-1] if places else run.label
    return f"The plug-in {where} failed to import: {type(error).__name__}: {cause.rstrip('.')}."
