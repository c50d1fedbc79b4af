"""A list of renames within a folder that takes effect whole or not at all.

The new files are first written in full to a staging folder. The list is saved there before the first rename, so after
a kill the next command finishes it. After an error, the renames so far are undone.
"""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import write_atomically
from outrider.tuning.output.manifest import MANIFEST

STAGING = ".outrider-staging"
_LIST = f"{STAGING}/renames-v1.json"

Rename = tuple[str, str]  # from and to, relative to the folder. Only a rename to the manifest replaces a file


def rename_all(folder: Path, renames: Sequence[Rename]) -> None:
    write_atomically(folder / _LIST, json.dumps(renames))
    try:
        _rename_the_rest(folder, renames)
    except BaseException:
        if os.path.lexists(folder / renames[-1][0]):  # or else the interruption came after the last rename
            _undo(folder, renames)
        raise
    (folder / _LIST).unlink()


def is_interrupted(folder: Path) -> bool:
    return (folder / _LIST).exists()


def finish_interrupted(folder: Path) -> None:
    """Completes the renames of a command that was killed, and removes whatever else it had staged."""
    if is_interrupted(folder):
        _rename_the_rest(folder, _read_list(folder))
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def _rename_the_rest(folder: Path, renames: Sequence[Rename]) -> None:
    for source, destination in renames:
        if os.path.lexists(folder / source) and (destination == MANIFEST or not os.path.lexists(folder / destination)):
            (folder / destination).parent.mkdir(parents=True, exist_ok=True)
            (folder / source).replace(folder / destination)


def _undo(folder: Path, renames: Sequence[Rename]) -> None:
    """Reverses the renames so far. If that fails too, the list stays, and the next command finishes it."""
    with suppress(OSError):
        for source, destination in reversed(renames):
            if os.path.lexists(folder / destination) and not os.path.lexists(folder / source):
                (folder / destination).rename(folder / source)
        (folder / _LIST).unlink()
        for parent in sorted({parent for _, name in renames for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):  # it is not empty
                (folder / parent).rmdir()


def _read_list(folder: Path) -> list[Rename]:
    """The saved list of renames. A folder may come from anyone, so no name in the list may lead out of it."""
    with suppress(ValueError, TypeError):
        renames = [(source, destination) for source, destination in json.loads((folder / _LIST).read_bytes())]
        if not any(Path(name).is_absolute() or os.pardir in Path(name).parts for pair in renames for name in pair):
            return renames
    raise InputError(f"{folder / _LIST} is damaged. Move {folder / STAGING} out of the folder, or give another --out.")
