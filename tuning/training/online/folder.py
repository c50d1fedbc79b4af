"""The folder in which one replica keeps its replay buffer and its trained draft weights from one run to the next."""

import fcntl
import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from outrider.platform.checkpoints.identity import model_identity
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.files import atomic_path, cache_dir, refuse_newer_version
from outrider.platform.settings.schema import Checked, build, option
from outrider.tuning.training.experiment import short_hash
from outrider.tuning.training.online.buffer import ServedRequest

FORMAT_VERSION = 1
_REQUEST_FILE = re.compile(r"(\d+)-([0-9a-f]{16})\.(json|partial)")  # its place in the order of arrival, and its key
_WEIGHTS_FOLDER = re.compile(r"weights-\d+")


@dataclass(frozen=True)
class AdaptationState(Checked):
    """The outcome of the updates so far. An update trains the draft weights further, and checks the result."""

    weights_version: int = option(0, "The version of the served weights. Version 0 is the decoder's own draft", low=0)
    candidate_version: int = option(0, "The version of newer weights that have neither gained nor lost, or 0", low=0)
    accepted_updates: int = 0
    rejected_updates: int = 0
    failed_updates: int = 0
    learning_rate: float = option(7e-5, "The learning rate of the next update", low=0)
    # These three are from the latest replay of the held-out requests, and are 0 before the first.
    original_tokens_per_pass: float = 0.0
    served_tokens_per_pass: float = 0.0
    candidate_tokens_per_pass: float = 0.0  # with the latest update's weights, accepted or not

    @property
    def latest_version(self) -> int:
        """The version from which the next update starts."""
        return self.candidate_version or self.weights_version


class AdaptationFolder:
    """A locked folder that only its owner can read. `state.json` names the weights, so writing it commits an update."""

    def __init__(self, config: DecoderConfig, deployment: str) -> None:
        """Takes the first `replica-N` under `adapt_dir` that no running replica has.

        The default `adapt_dir` depends on `deployment`, so that two servers of the same models share no traffic.
        """
        self._models = {"model": model_identity(config.model_source), "draft": model_identity(config.draft_source)}
        root = Path(config.adapt_dir or cache_dir() / "adapt" / short_hash((deployment, self._models))).absolute()
        try:
            self.path, self._lock = _lock_free_folder(root)
        except OSError as error:
            raise InputError(f"Cannot keep adapt's files in {root}: {error.strerror}. Set adapt_dir.") from None
        self._request_files: dict[str, Path] = {}  # by key
        self._next_number = 0
        try:
            self.save_state(self._read_state())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)

    def weights_path(self, version: int) -> Path:
        return self.path / f"weights-{version}"

    def save_state(self, state: AdaptationState) -> None:
        """Also deletes the weights that `state` does not name: older, worse or half-written."""
        _write_private(self.path / "state.json", {**self._models, "state": asdict(state)}, sync=True)
        self.state, named = state, {self.weights_path(state.weights_version), self.weights_path(state.latest_version)}
        for path in self.path.iterdir():
            if _WEIGHTS_FOLDER.fullmatch(path.name) and path not in named:
                shutil.rmtree(path)

    def read_requests(self) -> list[ServedRequest]:
        """The stored requests, oldest first. A file that a crash has damaged is deleted."""
        names = (_REQUEST_FILE.fullmatch(path.name) for path in (self.path / "requests").iterdir())
        requests = []
        for number, name in sorted((int(name[1]), name[0]) for name in names if name):
            path, self._next_number = self.path / "requests" / name, number + 1
            try:
                request = ServedRequest(**json.loads(path.read_bytes())["request"])
                self._request_files[request.key] = path
                requests.append(request)
            except (ValueError, KeyError, TypeError):
                path.unlink()
        return requests

    def save_requests(self, requests: Mapping[str, ServedRequest]) -> None:
        """Makes these, by key, the stored requests."""
        for key in self._request_files.keys() - requests.keys():
            self._request_files.pop(key).unlink(missing_ok=True)
        for key, request in requests.items():
            if key not in self._request_files:
                path = self.path / "requests" / f"{self._next_number}-{key}.json"
                fields = {name: getattr(request, name) for name in request.__dataclass_fields__}
                _write_private(path, {"request": fields}, sync=False)
                self._request_files[key], self._next_number = path, self._next_number + 1

    def _read_state(self) -> AdaptationState:
        if not (path := self.path / "state.json").exists():
            if any(_WEIGHTS_FOLDER.fullmatch(other.name) for other in self.path.iterdir()):
                raise InputError(f"{self.path} has weights and no state.json. Delete it, or set another adapt_dir.")
            return AdaptationState()
        restart = f"Delete {self.path} to start again from the draft model."
        try:
            stored = json.loads(path.read_bytes())
            refuse_newer_version(path, stored["version"], FORMAT_VERSION)
            state, changed = _parse_state(stored["state"]), [k for k, v in self._models.items() if stored[k] != v]
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. {restart}") from None
        if changed:
            raise InputError(f"{self.path} was made for another {changed[0]}. Delete it, or set another adapt_dir.")
        for weights in map(self.weights_path, filter(None, (state.weights_version, state.candidate_version))):
            if not weights.is_dir():
                raise InputError(f"{path} names {weights.name}, which is missing. {restart}")
        return state


def _parse_state(values: Any) -> AdaptationState:
    """Raises `ValueError` for a damaged state. `weights_version` is required, since it decides what is deleted."""
    try:
        return build(AdaptationState, {"weights_version": None} | values, "field")
    except InputError as error:
        raise ValueError(str(error)) from None


def _lock_free_folder(root: Path) -> tuple[Path, int]:
    """The folder, and the descriptor that holds its lock."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    for number in itertools.count():
        (path := root / f"replica-{number}").mkdir(0o700, exist_ok=True)
        path.chmod(0o700)
        (path / "requests").mkdir(0o700, exist_ok=True)
        lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(lock)
    return path, lock


def _write_private(path: Path, values: Mapping[str, Any], sync: bool) -> None:
    with atomic_path(path, only_writer=True, sync=sync) as partial:
        partial.touch(0o600)
        partial.write_text(json.dumps({"version": FORMAT_VERSION, **values}, separators=(",", ":")))
