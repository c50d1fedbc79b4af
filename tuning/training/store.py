"""Features on disk, a file for each text, within a budget. Any file may be missing: it is only a cache."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from outrider.tuning.training.example import Features, Text

FORMAT_VERSION = 1
_METADATA = {"outrider_format": str(FORMAT_VERSION)}
_OWN_NAME = re.compile(r"[0-9a-f]{16}\.safetensors|[0-9a-f]+\.partial")  # any other file is the user's
_HEADER_BYTES = 128  # at most, for each entry of a file's header


class FeatureStore:
    def __init__(self, folder: Path, taps: Sequence[int]) -> None:
        self._folder, self._taps = folder, taps
        self._room = 0  # bytes. It only reads until it is opened

    def open(self, budget: int, keys: Collection[str]) -> None:
        """Becomes the one writer. Drops what is of no use, and then what is over budget, keeping `keys` first."""
        self._folder.mkdir(exist_ok=True)
        self._room = budget
        ours = (path for path in self._folder.iterdir() if _OWN_NAME.fullmatch(path.name))
        for path in sorted(ours, key=lambda path: (path.stem not in keys, path.name)):
            if path == self._path(path.stem) and path.stem in self and path.stat().st_size <= self._room:
                self._room -= path.stat().st_size
            else:
                path.unlink()

    def __contains__(self, key: str) -> bool:
        try:
            with safe_open(self._path(key), "pt") as file:
                return file.metadata() == _METADATA and {f"tap.{layer}" for layer in self._taps} <= set(file.keys())
        except (OSError, SafetensorError):
            return False

    def get(self, key: str) -> Features | None:
        if key not in self:
            return None
        with safe_open(self._path(key), "pt") as file:
            return Features({layer: file.get_tensor(f"tap.{layer}") for layer in self._taps}, file.get_tensor("hidden"))

    def has_room(self, text: Text, width: int) -> bool:
        """Tells before they are computed whether a text's features would be kept."""
        rows = len(self._taps) * (len(text.tokens) - 1) + len(text.reply)
        return 2 * rows * width + _HEADER_BYTES * (len(self._taps) + 2) <= self._room

    def put(self, key: str, features: Features) -> None:
        """Keeps them if they fit. Nothing is evicted: every epoch reads every text once, so no text is hotter."""
        path = self._path(key)
        if path.exists():  # of a text that was lost, and may have been written differently this time
            self._room += path.stat().st_size
            path.unlink()
        tensors = {f"tap.{layer}": rows for layer, rows in features.taps.items()} | {"hidden": features.hidden}
        if len(data := save(tensors, _METADATA)) <= self._room:
            partial = path.with_suffix(".partial")
            partial.write_bytes(data)
            partial.replace(path)
            self._room -= len(data)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"
