"""Opening an address for its one writer, or for reading."""

import hashlib
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from outrider.platform.addresses import check_local, is_remote, local_path, naming_full_disk, reaching
from outrider.platform.errors import InputError, OutriderError
from outrider.platform.files import write_atomically
from outrider.platform.paths import cache_dir
from outrider.tuning.jobs import upload_of
from outrider.tuning.output.folder import Output
from outrider.tuning.output.lease import Lease, in_use
from outrider.tuning.output.mirror import Mirror, download
from outrider.tuning.output.renames import STAGING, finish_interrupted, is_interrupted
from outrider.tuning.output.store import Store

log = logging.getLogger(__name__)

_LOCK = ".lock"


@contextmanager
def open_output(address: str | Path, check: Callable[[Output], None] = lambda out: None) -> Iterator[Output]:
    """Refuses an address that another run is writing to, or that has no room. `check` may refuse it for its files."""
    with _open_remote(Store(str(address))) if is_remote(address) else _open_local(address, check) as output:
        with reaching(output.address, "write to", InputError):
            finish_interrupted(output.folder)
            check(output)
            write_atomically(output.folder / STAGING / "probe", "room")
            shutil.rmtree(output.folder / STAGING)
        yield output


@contextmanager
def fetched(address: str | Path) -> Iterator[Path]:
    """A local folder with what is at the address, to be read only. It does not disturb a writer."""
    if is_remote(address):
        store = Store(str(address))
        with tempfile.TemporaryDirectory(prefix="outrider-") as copy:
            with _as_bad_input():
                download(store, Path(copy))
            if not any(Path(copy).iterdir()):
                raise InputError(f"There is nothing in {store.address}. Give the --out of an earlier run.")
            yield Path(copy)
    else:
        folder = local_path(address)
        if not folder.is_dir() and not (folder := _durable(folder)).is_dir():
            raise InputError(f"{folder} is not a folder. Give the --out of an earlier run.")
        if is_interrupted(folder):
            with _locked(folder, str(folder)), reaching(folder, "write to"):
                finish_interrupted(folder)
        yield folder


@contextmanager
def _open_local(address: str | Path, check: Callable[[Output], None]) -> Iterator[Output]:
    check_local(address, "--out")
    folder = _durable(local_path(address))
    output = Output(str(folder), folder)
    with reaching(folder, "write to", InputError):
        if not os.path.lexists(lock := folder / _LOCK):
            check(output)  # before the lock is made, so that a folder that is refused is left as it was found
        elif lock.is_symlink() or lock.stat().st_size:  # locking would empty it
            raise output.conflict(_LOCK)
    with _locked(folder, output.address), naming_full_disk(folder):
        yield output


@contextmanager
def _open_remote(store: Store) -> Iterator[Output]:
    """The mirror has a fixed place, so that a killed run's is cleared by the next, which its lock tells of the kill."""
    home = cache_dir().absolute() / "outputs" / hashlib.sha256(store.address.encode()).hexdigest()[:16]
    folder, record, name = home / "mirror", home / "writer", f"{time.time_ns()}-{secrets.token_hex(4)}"
    with _locked(home, store.address), ExitStack() as stack:
        with _as_bad_input(), reaching(home, "write to"):
            dead = record.read_text() if record.exists() else ""
            write_atomically(record, name)
            lease = Lease(store, name)
            stack.callback(lease.release)
            lease.acquire(dead)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            mirror = Mirror(store, lease, folder)
        try:
            yield Output(store.address, folder, mirror)
        except BaseException:
            with suppress(OutriderError):  # the appends are safe as they are, and the first error is the one to show
                mirror.close()
            raise
        mirror.close()


@contextmanager
def _locked(folder: Path, address: str) -> Iterator[None]:
    lock = FileLock(folder / _LOCK)
    with reaching(folder, "write to", InputError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise in_use(address) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """A store that fails at the first touch was most likely named wrongly."""
    try:
        yield
    except OutriderError as error:
        raise InputError(str(error)) from None


def _durable(path: Path) -> Path:
    """The path in full, or its counterpart in the home folder if it depends on a Ray job's temporary one."""
    whole = Path(os.path.normpath(Path.cwd() / path))
    upload = upload_of(whole) or (None if path.is_absolute() else upload_of(Path.cwd()))
    if upload is None:
        return path.resolve()
    parts = [part for part in Path(os.path.relpath(whole, upload)).parts if part != os.pardir]
    folder = Path.home().joinpath("outrider-results", *parts)
    log.warning("Ray deletes a job's working folder, so %s stands for %s on this node.", path, folder)
    return folder
