"""Output at a remote address: the store, the lease that admits one writer, and the local mirror that is worked in.

An object store has no locks, appends or renames, so each guarantee of a local folder is rebuilt from whole objects:

- One writer at a time: `WriterLease`.
- No finished trial is lost: each append to the journal is an object of its own, named for its writer's generation and
  its offset. The appends are merged into the journal whenever that would double its size, and on closing.
- A set of files appears whole: the changes are first uploaded as one archive, which is deleted once each change is
  made. Any reader or writer that finds an archive applies it.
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

log = logging.getLogger(__name__)

PRIVATE = ".outrider"  # the folder for what only this package reads
_OBJECT_STORES = ("s3", "gcs")  # these need no folders, and show a file only once it is whole


class RemoteStore:
    """Reads and writes whole files under a remote address, through pyarrow."""

    def __init__(self, address: str) -> None:
        self.address = redacted(address)
        self._system, self._root = file_system(address)
        if self._system.type_name == "s3":  # one request for a small file, not three, where pyarrow has the option
            with suppress(InputError):
                self._system, _ = file_system(f"{address}{'&' if '?' in address else '?'}allow_delayed_open=true")

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each file at any depth in `folder`, by its path within that folder."""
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
            except OSError:  # an object that is deleted between the opening and the reading raises a plain OSError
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


HEARTBEAT_S = 1.0
EXPIRY_S = 15.0
_WRITERS, _REVOKED = f"{PRIVATE}/writers", f"{PRIVATE}/revoked"


def in_use_error(address: str) -> InputError:
    return InputError(f"Another run is writing to {address}. Wait for it to end, or give another --out.")


class WriterLease:
    """Admits one writer to an address, with no conditional write and no comparison of two machines' clocks.

    A writer keeps changing a heartbeat file of its own, and lists the others only after writing it, so of any two
    writers at least one sees the other. A writer whose file stops changing is revoked, by a marker that is never
    deleted. Without that marker, a writer that was only suspended would wake up and overwrite its successor's results.
    """

    def __init__(self, store: RemoteStore, name: str) -> None:
        self.generation = 0  # greater than that of any writer that was revoked
        self._store, self._name = store, name
        self._heartbeats = count()
        self._renewed = 0.0
        self._lost = False
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._send_heartbeats, name="lease", daemon=True)

    def acquire(self, dead: str) -> None:
        """Raises if another writer is alive. The writer named `dead` is known to have ended, so it is not awaited."""
        self._renew()
        self._thread.start()
        for other in self._store.sizes(_WRITERS).keys() - self._store.sizes(_REVOKED).keys() - {self._name}:
            if other == dead:
                self._revoke(other)
            else:
                self._wait_for_expiry(other)
        self.generation = len(self._store.sizes(_REVOKED))

    def release(self) -> None:
        self._lost = True
        self._released.set()
        if self._thread.is_alive():
            self._thread.join()
        with suppress(OutriderError):  # the lease then expires by itself
            self._store.delete(f"{_WRITERS}/{self._name}")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wraps a write, which starts only under the lease. Unless this raises, the next writer sees the write."""
        self._confirm()
        yield
        self._confirm()

    def _confirm(self) -> None:
        # This uses the wall clock, since the monotonic clock stops while a machine sleeps.
        if not self._lost and not 0 <= time.time() - self._renewed < EXPIRY_S / 2:
            self._renew()
        if self._lost:
            raise OutriderError(f"This run no longer holds {self._store.address}, so it has stopped writing there.")

    def _send_heartbeats(self) -> None:
        while not self._lost and not self._released.wait(HEARTBEAT_S):
            with suppress(OutriderError):  # an outage is reported by the next write
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            began = time.time()
            self._store.put(f"{_WRITERS}/{self._name}", b"%016d" % next(self._heartbeats))
            if self._store.get(f"{_REVOKED}/{self._name}") is None:
                self._renewed = began
            else:
                self._lost = True

    def _wait_for_expiry(self, other: str) -> None:
        """Returns once the other writer has left or has been revoked, and raises if its heartbeat changes."""
        file = f"{_WRITERS}/{other}"
        patience = 0 if other < self._name else 2  # of two that start together, the later one gives way first
        last, since, told = self._store.get(file), time.monotonic(), False
        while last is not None and (silence := time.monotonic() - since) < EXPIRY_S:
            if silence > 3 * HEARTBEAT_S and not told:
                log.warning("The last run into %s is silent. Taking over within %g s.", self._store.address, EXPIRY_S)
                told = True
            time.sleep(HEARTBEAT_S / 4)
            if (heartbeat := self._store.get(file)) != last:
                if heartbeat is not None and not patience:
                    raise in_use_error(self._store.address)
                last, since, patience = heartbeat, time.monotonic(), patience - 1
        if last is not None and self._revoke(other) != last:
            time.sleep(EXPIRY_S)  # it renewed just before the marker was written, and trusts that renewal for a while

    def _revoke(self, other: str) -> bytes | None:
        """Revokes another writer's lease, and returns its last heartbeat."""
        self._store.put(f"{_REVOKED}/{other}", b"revoked")
        heartbeat = self._store.get(f"{_WRITERS}/{other}")
        self._store.delete(f"{_WRITERS}/{other}")
        return heartbeat


T = TypeVar("T")
Stamp = tuple[int, int, int]
Changes = Mapping[str, bytes | None]  # the new contents of each file, or None for one that is deleted

_PENDING, _DELETED = f"{PRIVATE}/pending-v1.zip", ".deleted.json"
_APPENDS = f"{PRIVATE}/appends-v1"
_MERGE_FROM = 1 << 16  # bytes
_TRANSFERS = 8  # at once
_CLOCK_TICK_S = 0.05  # a file may change again within this time and keep its stamp


def download(store: RemoteStore, folder: Path) -> tuple[list[str], Changes]:
    """Fills `folder` with the store's files, up to date. Returns their names, and any changes that were pending."""
    # Appends and pending changes come first: what a live writer applies meanwhile is then in the files.
    names = sorted(store.sizes(_APPENDS))
    appends = dict(zip(names, _in_parallel(lambda name: store.get(f"{_APPENDS}/{name}"), names), strict=True))
    pending = _unpacked(archive, store.address) if (archive := store.get(_PENDING)) else {}
    sizes = {name: size for name, size in store.sizes().items() if _is_mirrored(name)}
    if (size := sum(sizes.values())) > shutil.disk_usage(folder).free:
        raise InputError(f"{store.address} holds {size / 1e9:.1f} GB, too much to copy here. Name a run's own folder.")

    def fetch(name: str) -> None:
        _write(folder / name, pending[name] if name in pending else store.get(name))

    with reporting_io_errors(folder, "write to"):
        _in_parallel(fetch, sizes.keys() | pending.keys())
        if appends:
            _replay(appends, folder / JOURNAL, store.address)
    return [name for name in sizes.keys() | pending.keys() if (folder / name).is_file()], pending


class LocalMirror:
    """A local copy of a remote folder, whose changes are uploaded under a lease."""

    def __init__(self, store: RemoteStore, lease: WriterLease, folder: Path) -> None:
        self._store, self._lease, self._folder = store, lease, folder
        names, self._pending = download(store, folder)
        time.sleep(_CLOCK_TICK_S if names else 0)
        self._uploaded = {name: _stamp(folder / name) for name in names}
        self._merged_size = _size(folder / JOURNAL)
        self._apply_pending()

    def refresh(self, names: Collection[str]) -> None:
        """Downloads these files again."""
        self._apply_pending()
        stored = self._store.sizes().keys() & names
        _in_parallel(lambda name: _write(self._folder / name, self._store.get(name) if name in stored else None), names)

    def upload_atomically(self, names: Collection[str]) -> None:
        """Uploads these files, or deletes those that the folder lacks. Either all the changes are made or none is."""
        changes = {name: file.read_bytes() if (file := self._folder / name).is_file() else None for name in names}
        self._put(_PENDING, _packed(changes))
        self._pending = changes
        self._apply_pending()

    def upload(self, name: str) -> None:
        """Sends what has changed in a file or a folder, and removes what is gone from it."""
        top = self._folder / name
        files = {file.relative_to(self._folder).as_posix() for file in (top, *top.rglob("*")) if file.is_file()}
        _in_parallel(self._send, filter(_is_mirrored, files - {JOURNAL}))
        for gone in [old for old in self._uploaded.keys() - files if f"{old}/".startswith(f"{name}/")]:
            self._put(gone, None)
            del self._uploaded[gone]

    def append(self, offset: int, data: bytes) -> None:
        if offset >= max(2 * self._merged_size, _MERGE_FROM):
            self._merge_appends(offset)
        self._put(f"{_APPENDS}/{self._lease.generation:06}/{offset:015}", data)

    def close(self) -> None:
        if (journal := self._folder / JOURNAL).exists() and self._store.sizes(_APPENDS):
            self._merge_appends(_size(journal))

    def _put(self, name: str, data: bytes | None) -> None:
        """Writes a file of the store under the lease. None deletes the file."""
        with self._lease.held():
            self._store.delete(name) if data is None else self._store.put(name, data)

    def _apply_pending(self) -> None:
        if pending := self._pending:
            _in_parallel(lambda name: self._put(name, pending[name]), pending.keys() - {RESULTS})
            if RESULTS in pending:  # last, for those who read the store with other tools
                self._put(RESULTS, pending[RESULTS])
            self._put(_PENDING, None)
            self._pending = {}

    def _send(self, name: str) -> None:
        file = self._folder / name
        with reporting_io_errors(file, "read"):
            if (stamp := _stamp(file)) and stamp == self._uploaded.get(name):
                return
            data = file.read_bytes()
        self._put(name, data)
        self._uploaded[name] = stamp

    def _merge_appends(self, length: int) -> None:
        self._put(JOURNAL, (self._folder / JOURNAL).read_bytes()[:length])
        for generation in range(self._lease.generation + 1):
            self._store.delete_folder(f"{_APPENDS}/{generation:06}")
        self._merged_size = length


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
            deleted = dict.fromkeys(filter(_is_mirrored, json.loads(archive.read(_DELETED))))
            return deleted | {name: archive.read(name) for name in filter(_is_mirrored, archive.namelist())}
    except (zipfile.BadZipFile, KeyError, ValueError):
        raise InputError(f"{_PENDING} in {address} is damaged. Delete it, or give another --out.") from None


def _write(file: Path, data: bytes | None) -> None:
    if data is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    elif file.is_file():
        file.unlink()


def _replay(appends: dict[str, bytes | None], journal: Path, address: str) -> None:
    """Adds the appends to the journal. A later generation overwrites any late append of a revoked writer."""
    merged_size = _size(journal)
    with journal.open("ab") as file:
        for name, data in appends.items():
            if data is None or (offset := int(PurePosixPath(name).name)) < merged_size:
                continue
            if offset > _size(journal):
                raise InputError(f"Part of the {JOURNAL} in {address} was deleted. Restore it, or give another --out.")
            file.truncate(offset)
            file.write(data)
            file.flush()


def _is_mirrored(name: str) -> bool:
    """Hidden files other than a manifest are not mirrored, nor are keys that lead out of the folder."""
    return all(part == MANIFEST or (part and not part.startswith(".")) for part in name.split("/"))


def _stamp(file: Path) -> Stamp | None:
    """A value that changes whenever the file does, or None if the file changed too recently to rely on its time."""
    status = file.stat()
    settled = time.time() - status.st_mtime >= _CLOCK_TICK_S
    return (status.st_ino, status.st_size, status.st_mtime_ns) if settled else None


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _in_parallel(transfer: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        return list(pool.map(transfer, names))
