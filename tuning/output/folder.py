"""An output folder that is open for writing: which files a command may change, and how it replaces them."""

import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.platform.addresses import naming_full_disk, reaching, within
from outrider.platform.errors import InputError
from outrider.tuning.output.manifest import MANIFEST, Manifest, file_hash, read_manifest, write_manifest
from outrider.tuning.output.mirror import Mirror
from outrider.tuning.output.names import JOURNAL, RESULTS
from outrider.tuning.output.renames import STAGING, Rename, finish_interrupted, is_interrupted, rename_all

if TYPE_CHECKING:
    from outrider.tuning.output.journal import Journal

log = logging.getLogger(__name__)

PREVIOUS = "previous"  # its subfolders 1, 2... hold what later runs have replaced
_NEW, _OLD = f"{STAGING}/new", f"{STAGING}/old"
_MARKERS = (RESULTS, "config.json")  # readers take a set of files to be there if these are, so they are renamed in last


class Output:
    def __init__(self, address: str, folder: Path, mirror: Mirror | None = None) -> None:
        self.address = address  # durable, and fit to print
        self.folder = folder  # local, to work in
        self._mirror = mirror
        self._journal: Journal | None = None
        self.moved_to: Path | None = None  # the folder that took the earlier files in the latest `replacing`, if any

    @property
    def is_remote(self) -> bool:
        return self._mirror is not None

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.folder)

    def check(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        """Refuses a command that may write these files, unless each is absent or is as outrider left it.

        `inputs` are the other paths that the command uses, none of which it may replace.
        """
        manifest, used = self.manifest, {os.path.realpath(path) for path in inputs}
        for name in names:
            path = self.folder / name
            if os.path.realpath(path) in used:
                raise InputError(f"This command both uses {path} and would replace it. Give another --out.")
            for parent in Path(name).parents[:-1]:
                self._check_subfolder(parent.as_posix())
            if os.path.lexists(path) and name not in manifest:
                raise self.conflict(name)
            if os.path.lexists(path) and not self._is_unchanged(name, manifest):
                raise InputError(
                    f"{within(self.address, name)} has changed since outrider wrote it, and this command would "
                    "replace it. Rename or delete it, or give another --out."
                )
        self._check_subfolder(PREVIOUS)

    def conflict(self, name: str) -> InputError:
        """The error for a file of the user's that is in the way."""
        return InputError(
            f"{self.address} already has {name}, which outrider did not write and this command would change. "
            "Rename it, or give another --out."
        )

    @contextmanager
    def replacing(self, names: Collection[str] = (), *, keep_previous: bool) -> Iterator[Path]:
        """Yields an empty folder. The files written there enter the output folder together, or after an error none do.

        They supersede outrider's earlier files of the same names, and those among `names`. With `keep_previous` the
        earlier files move to previous/N, unless the new ones are all the same. Without it only those that the user may
        have edited do, and the rest are deleted, which suits files that can be made again.
        """
        staged = self.folder / _NEW
        with naming_full_disk(self.folder), reaching(self.address, "write to"):
            finish_interrupted(self.folder)
            try:
                staged.mkdir(parents=True)
                yield staged
                self._commit(_synced_files(staged), names, keep_previous)
            finally:
                if not is_interrupted(self.folder):
                    shutil.rmtree(self.folder / STAGING, ignore_errors=True)

    def publish(self, *names: str) -> None:
        """Uploads files or subfolders that are changed in place, such as a database. Each file arrives whole."""
        if self._mirror:
            for name in names:
                self._mirror.publish(Path(name).as_posix())

    def journal(self) -> "Journal":
        """Optuna's back end for `study.journal`, which needs no publishing."""
        from outrider.tuning.output.journal import Journal

        self._journal = self._journal or Journal(self.folder / JOURNAL, self._mirror.append if self._mirror else None)
        return self._journal

    def _commit(self, new: Manifest, names: Collection[str], keep_previous: bool) -> None:
        if self._mirror:  # the user may have changed the remote files while the command worked
            self._mirror.refresh({*names, *new})
        manifest = self.manifest
        stale = {name for name in names if name in manifest and self._is_unchanged(name, manifest)}
        old = [name for name in stale | new.keys() if os.path.lexists(self.folder / name)]
        old.sort(key=lambda name: (name not in _MARKERS, name))
        keep_all = keep_previous and any(name not in new or file_hash(self.folder / name) != new[name] for name in old)
        kept = [name for name in old if keep_all or not self._is_disposable(name, manifest, new)]
        previous = next(name for n in count(1) if not os.path.lexists(self.folder / (name := f"{PREVIOUS}/{n}")))

        renames: list[Rename] = [(name, f"{previous if name in kept else _OLD}/{name}") for name in old]
        renames += [(f"{_NEW}/{name}", name) for name in sorted(new, key=lambda name: (name in _MARKERS, name))]
        manifests = {f"{previous}/{MANIFEST}": {n: manifest[n] for n in kept if n in manifest}} if kept else {}
        manifests[MANIFEST] = {name: digest for name, digest in manifest.items() if name not in old} | new
        for name, files in manifests.items():
            write_manifest(self.folder / _NEW / name, files)
            renames.append((f"{_NEW}/{name}", name))
        rename_all(self.folder, renames)
        self.moved_to = self.folder / previous if kept else None
        if self._mirror:
            self._mirror.publish_together({*old, *new, *manifests, *(f"{previous}/{name}" for name in kept)})
        if kept:
            moved = kept[0] if len(kept) == 1 else f"{kept[0]} and {len(kept) - 1} more file(s)"
            log.info("Moved the earlier %s to %s", moved, within(self.address, previous))

    def _is_unchanged(self, name: str, manifest: Manifest) -> bool:
        """A file with no recorded hash counts as unchanged, since replacing it only moves it aside."""
        found = file_hash(self.folder / name)
        return found is not None and manifest[name] in (found, None)

    def _is_disposable(self, name: str, manifest: Manifest, new: Manifest) -> bool:
        found = file_hash(self.folder / name)
        return found is not None and found in (manifest.get(name), new.get(name))

    def _check_subfolder(self, name: str) -> None:
        """Refuses a subfolder that is a file, or is on another file system, where a rename cannot reach it."""
        path = self.folder / name
        if os.path.lexists(path) and not (path.is_dir() and path.stat().st_dev == self.folder.stat().st_dev):
            raise self.conflict(name)


def _synced_files(folder: Path) -> Manifest:
    """The hash of each file in the folder, once all of it is on the disk."""
    files: Manifest = {}
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        files[path.relative_to(folder).as_posix()] = file_hash(path)
    return files
