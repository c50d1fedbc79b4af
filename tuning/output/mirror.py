"""A local copy of a remote folder, and the way back.

An object cannot be appended to, so each append to the journal is an object of its own, named for its writer's
generation and its offset. They are folded into the journal whenever that would double it, and on closing.

Nor can several objects be written at once. So a set of changes is first uploaded as one archive, and the archive is
deleted once each change is made. Whoever finds an archive applies it.
"""

import io
import json
import shutil
import time
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypeVar

from outrider.platform.addresses import reaching
from outrider.platform.errors import InputError
from outrider.tuning.output.lease import Lease
from outrider.tuning.output.manifest import MANIFEST
from outrider.tuning.output.names import JOURNAL, RESULTS
from outrider.tuning.output.store import PRIVATE, Store

T = TypeVar("T")
Stamp = tuple[int, int, int]
Changes = Mapping[str, bytes | None]  # the new contents of each file, or None for one that is deleted

_PENDING, _DELETED = f"{PRIVATE}/pending-v1.zip", ".deleted.json"
_APPENDS = f"{PRIVATE}/appends-v1"
_FOLD_FROM = 1 << 16  # bytes
_TRANSFERS = 8  # at once
_CLOCK_TICK_S = 0.05  # a file may change again within this time and keep its stamp


def download(store: Store, folder: Path) -> tuple[list[str], Changes]:
    """Fills `folder` with the store's files, up to date. Returns their names, and any changes that were pending."""
    # Appends and pending changes come first: what a live writer applies meanwhile is then in the files.
    names = sorted(store.sizes(_APPENDS))
    appends = dict(zip(names, _each(lambda name: store.get(f"{_APPENDS}/{name}"), names), strict=True))
    pending = _unpacked(archive, store.address) if (archive := store.get(_PENDING)) else {}
    sizes = {name: size for name, size in store.sizes().items() if _is_result(name)}
    if (size := sum(sizes.values())) > shutil.disk_usage(folder).free:
        raise InputError(f"{store.address} holds {size / 1e9:.1f} GB, too much to copy here. Name a run's own folder.")

    def fetch(name: str) -> None:
        _write(folder / name, pending[name] if name in pending else store.get(name))

    with reaching(folder, "write to"):
        _each(fetch, sizes.keys() | pending.keys())
        if appends:
            _replay(appends, folder / JOURNAL, store.address)
    return [name for name in sizes.keys() | pending.keys() if (folder / name).is_file()], pending


class Mirror:
    def __init__(self, store: Store, lease: Lease, folder: Path) -> None:
        self._store, self._lease, self._folder = store, lease, folder
        names, self._pending = download(store, folder)
        time.sleep(_CLOCK_TICK_S if names else 0)
        self._published = {name: _stamp(folder / name) for name in names}
        self._folded = _size(folder / JOURNAL)
        self._apply_pending()

    def refresh(self, names: Collection[str]) -> None:
        """Downloads these files again."""
        self._apply_pending()
        stored = self._store.sizes().keys() & names
        _each(lambda name: _write(self._folder / name, self._store.get(name) if name in stored else None), names)

    def publish_together(self, names: Collection[str]) -> None:
        """Makes the store's files of these names what the folder's are, all of them or none."""
        changes = {name: file.read_bytes() if (file := self._folder / name).is_file() else None for name in names}
        with self._lease.held():
            self._store.put(_PENDING, _packed(changes))
        self._pending = changes
        self._apply_pending()

    def publish(self, name: str) -> None:
        """Sends what has changed in a file or a folder, and removes what is gone from it."""
        top = self._folder / name
        files = {file.relative_to(self._folder).as_posix() for file in (top, *top.rglob("*")) if file.is_file()}
        _each(self._send, filter(_is_result, files - {JOURNAL}))
        for gone in [old for old in self._published.keys() - files if f"{old}/".startswith(f"{name}/")]:
            with self._lease.held():
                self._store.delete(gone)
            del self._published[gone]

    def append(self, offset: int, data: bytes) -> None:
        if offset >= max(2 * self._folded, _FOLD_FROM):
            self._fold(offset)
        with self._lease.held():
            self._store.put(f"{_APPENDS}/{self._lease.generation:06}/{offset:015}", data)

    def close(self) -> None:
        if (journal := self._folder / JOURNAL).exists() and self._store.sizes(_APPENDS):
            self._fold(_size(journal))

    def _apply_pending(self) -> None:
        def apply(name: str) -> None:
            with self._lease.held():
                self._store.delete(name) if (data := self._pending[name]) is None else self._store.put(name, data)

        if self._pending:
            _each(apply, self._pending.keys() - {RESULTS})
            _each(apply, self._pending.keys() & {RESULTS})  # last, for those who read the store with other tools
            with self._lease.held():
                self._store.delete(_PENDING)
            self._pending = {}

    def _send(self, name: str) -> None:
        file = self._folder / name
        with reaching(file, "read"):
            if (stamp := _stamp(file)) and stamp == self._published.get(name):
                return
            data = file.read_bytes()
        with self._lease.held():
            self._store.put(name, data)
        self._published[name] = stamp

    def _fold(self, length: int) -> None:
        data = (self._folder / JOURNAL).read_bytes()[:length]
        with self._lease.held():
            self._store.put(JOURNAL, data)
        for generation in range(self._lease.generation + 1):
            self._store.delete_folder(f"{_APPENDS}/{generation:06}")
        self._folded = length


def _packed(changes: Changes) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(_DELETED, json.dumps([name for name, contents in changes.items() if contents is None]))
        for name, contents in changes.items():
            if contents is not None:
                archive.writestr(name, contents)
    return data.getvalue()


def _unpacked(data: bytes, address: str) -> Changes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            deleted = dict.fromkeys(filter(_is_result, json.loads(archive.read(_DELETED))))
            return deleted | {name: archive.read(name) for name in filter(_is_result, archive.namelist())}
    except (zipfile.BadZipFile, KeyError, ValueError):
        raise InputError(f"{_PENDING} in {address} is damaged. Delete it, or give another --out.") from None


def _write(file: Path, data: bytes | None) -> None:
    if data is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    elif file.is_file():
        file.unlink()


def _replay(appends: dict[str, bytes | None], journal: Path, address: str) -> None:
    """A later generation writes over an earlier one, which may have gone on briefly after it lost its lease."""
    folded = _size(journal)
    with journal.open("ab") as file:
        for name, data in appends.items():
            if data is None or (offset := int(PurePosixPath(name).name)) < folded:
                continue
            if offset > _size(journal):
                raise InputError(f"Part of the {JOURNAL} in {address} was deleted. Restore it, or give another --out.")
            file.truncate(offset)
            file.write(data)
            file.flush()


def _is_result(name: str) -> bool:
    """Whether a key is mirrored. Hidden files other than a manifest are not, nor keys that lead out of the folder."""
    return all(part == MANIFEST or (part and not part.startswith(".")) for part in name.split("/"))


def _stamp(file: Path) -> Stamp | None:
    """What changes whenever the file does, unless it is too new to tell."""
    status = file.stat()
    settled = time.time() - status.st_mtime >= _CLOCK_TICK_S
    return (status.st_ino, status.st_size, status.st_mtime_ns) if settled else None


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _each(transfer: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        return list(pool.map(transfer, names))
