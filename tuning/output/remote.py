"""Whole files under a remote address.

One writer for a remote address, on stores that have no locks and no conditional writes.

A writer keeps changing a file of its own, and lists the others only after writing it, so of any two at least one
sees the other. A file that stops changing is revoked, by a mark that stays for good. No two clocks are compared.

A local copy of a remote folder, and the way back.

An object cannot be appended to, so each append to the journal is an object of its own, named for its writer's
generation and its offset. They are folded into the journal whenever that would double it, and on closing.

Nor can several objects be written at once. So a set of changes is first uploaded as one archive, and the archive is
deleted once each change is made. Whoever finds an archive applies it.
"""

import io
import json
import logging
import secrets
import shutil
import threading
import time
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import TypeVar

from pyarrow.fs import FileSelector, FileType

from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.data.uris import file_system, redacted, reporting_io_errors
from outrider.tuning.output.manifest import MANIFEST
from outrider.tuning.output.names import JOURNAL, RESULTS

PRIVATE = ".outrider"  # the folder for what only this package reads
_OBJECT_STORES = ("s3", "gcs")  # these need no folders, and show a file only once it is whole


class RemoteStore:
    def __init__(self, address: str) -> None:
        self.address = redacted(address)
        self._system, self._root = file_system(address)
        if self._system.type_name == "s3":  # one request for a small file, not three, where pyarrow has the option
            with suppress(InputError):
                self._system, _ = file_system(f"{address}{'&' if '?' in address else '?'}allow_delayed_open=true")

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of the files at any depth in `folder`, by their names within it."""
        base = self._path(folder)
        with reporting_io_errors(self.address, "read"):
            found = self._system.get_file_info(FileSelector(base, allow_not_found=True, recursive=True))
        return {info.path.removeprefix(f"{base}/"): info.size for info in found if info.type == FileType.File}

    def get(self, name: str) -> bytes | None:
        path = self._path(name)
        with reporting_io_errors(self.address, "read"):
            try:
                with self._system.open_input_stream(path, compression=None) as file:
                    return file.read()
            except FileNotFoundError:
                return None
            except OSError:  # an object that is deleted between the opening and the reading fails in other words
                if self._system.get_file_info(path).type == FileType.NotFound:
                    return None
                raise

    def put(self, name: str, data: bytes) -> None:
        path = self._path(name)
        with reporting_io_errors(self.address, "write to"):
            if self._system.type_name in _OBJECT_STORES:
                self._write(path, data)
                return
            partial = self._path(f"{PRIVATE}/partial-{secrets.token_hex(4)}")
            for file in (partial, path):
                self._system.create_dir(str(PurePosixPath(file).parent))
            self._write(partial, data)
            self._system.move(partial, path)

    def delete(self, name: str) -> None:
        with reporting_io_errors(self.address, "write to"), suppress(FileNotFoundError):
            self._system.delete_file(self._path(name))

    def delete_folder(self, name: str) -> None:
        with reporting_io_errors(self.address, "write to"), suppress(FileNotFoundError):
            self._system.delete_dir(self._path(name))

    def _write(self, path: str, data: bytes) -> None:
        # In one call, since a stream that is dropped half-way commits what it has.
        with self._system.open_output_stream(path, compression=None) as file:
            file.write(data)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")


log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
EXPIRY_S = 15.0
_WRITERS, _REVOKED = f"{PRIVATE}/writers", f"{PRIVATE}/revoked"


def in_use_error(address: str) -> InputError:
    return InputError(f"Another run is writing to {address}. Wait for it to end, or give another --out.")


class WriterLease:
    def __init__(self, store: RemoteStore, name: str) -> None:
        self.generation = 0  # greater than that of any writer that was revoked
        self._store, self._name = store, name
        self._beats = count()
        self._renewed = 0.0
        self._lost = False
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def acquire(self, dead: str) -> None:
        """`dead` names a writer that is known to have ended, and so needs no watching."""
        self._renew()
        self._heart.start()
        for rival in self._store.sizes(_WRITERS).keys() - self._store.sizes(_REVOKED).keys() - {self._name}:
            if rival == dead:
                self._revoke(rival)
            else:
                self._outlast(rival)
        self.generation = len(self._store.sizes(_REVOKED))

    def release(self) -> None:
        self._lost = True
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        with suppress(OutriderError):  # then it expires
            self._store.delete(f"{_WRITERS}/{self._name}")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wraps a write. It starts only under the lease, and if it returns, the next writer will see it."""
        self._confirm()
        yield
        self._confirm()

    def _confirm(self) -> None:
        # By the wall clock, which runs on while a machine sleeps.
        if not self._lost and not 0 <= time.time() - self._renewed < EXPIRY_S / 2:
            self._renew()
        if self._lost:
            raise OutriderError(f"This run no longer holds {self._store.address}, so it has stopped writing there.")

    def _beat(self) -> None:
        while not self._lost and not self._released.wait(HEARTBEAT_S):
            with suppress(OutriderError):  # an outage is reported by the next write
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            began = time.time()
            self._store.put(f"{_WRITERS}/{self._name}", b"%016d" % next(self._beats))
            if self._store.get(f"{_REVOKED}/{self._name}") is None:
                self._renewed = began
            else:
                self._lost = True

    def _outlast(self, rival: str) -> None:
        """Returns once the rival has left or is revoked, and raises if it shows life."""
        file = f"{_WRITERS}/{rival}"
        patience = 0 if rival < self._name else 2  # of two that start together, the later one gives way first
        last, since, told = self._store.get(file), time.monotonic(), False
        while last is not None and (silence := time.monotonic() - since) < EXPIRY_S:
            if silence > 3 * HEARTBEAT_S and not told:
                log.warning("The last run into %s is silent. Taking over within %g s.", self._store.address, EXPIRY_S)
                told = True
            time.sleep(HEARTBEAT_S / 4)
            if (beat := self._store.get(file)) != last:
                if beat is not None and not patience:
                    raise in_use_error(self._store.address)
                last, since, patience = beat, time.monotonic(), patience - 1
        if last is not None and self._revoke(rival) != last:
            time.sleep(EXPIRY_S)  # it woke just before the mark, and trusts that renewal for a while

    def _revoke(self, rival: str) -> bytes | None:
        """Returns its last beat."""
        self._store.put(f"{_REVOKED}/{rival}", b"revoked")
        beat = self._store.get(f"{_WRITERS}/{rival}")
        self._store.delete(f"{_WRITERS}/{rival}")
        return beat


T = TypeVar("T")
Stamp = tuple[int, int, int]
Changes = Mapping[str, bytes | None]  # the new contents of each file, or None for one that is deleted

_PENDING, _DELETED = f"{PRIVATE}/pending-v1.zip", ".deleted.json"
_APPENDS = f"{PRIVATE}/appends-v1"
_FOLD_FROM = 1 << 16  # bytes
_TRANSFERS = 8  # at once
_CLOCK_TICK_S = 0.05  # a file may change again within this time and keep its stamp


def download(store: RemoteStore, folder: Path) -> tuple[list[str], Changes]:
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

    with reporting_io_errors(folder, "write to"):
        _each(fetch, sizes.keys() | pending.keys())
        if appends:
            _replay(appends, folder / JOURNAL, store.address)
    return [name for name in sizes.keys() | pending.keys() if (folder / name).is_file()], pending


class LocalMirror:
    def __init__(self, store: RemoteStore, lease: WriterLease, folder: Path) -> None:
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

    def upload_atomically(self, names: Collection[str]) -> None:
        """Makes the store's files of these names what the folder's are, all of them or none."""
        changes = {name: file.read_bytes() if (file := self._folder / name).is_file() else None for name in names}
        with self._lease.held():
            self._store.put(_PENDING, _packed(changes))
        self._pending = changes
        self._apply_pending()

    def upload(self, name: str) -> None:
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
        with reporting_io_errors(file, "read"):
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
