"""The files of something that was trained to draft for one target. Reading them never runs code."""

import os
import pickle
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from outrider.platform.errors import InputError, first_line
from outrider.platform.models.repository import Repository

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class HeadFiles:
    """A folder or a hub repository, which is read only as far as it is asked."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def repository(self) -> Repository:
        return Repository(self.name)

    @cached_property
    def config(self) -> dict[str, Any]:
        """What config.json holds, or nothing if there is none."""
        is_file = os.path.isfile(os.path.expanduser(self.name))  # noqa: PTH111, PTH113 (Path raises for an unknown user)
        return {} if is_file or not self.repository.has("config.json") else self.repository.read_json("config.json")

    def tensors(self, *files: str) -> dict[str, Tensor]:
        """Of the first of these files that there is, whole or in shards. They are mapped into memory, not copied."""
        files = files or WEIGHT_FILES
        for file in files:
            if paths := self._fetch(file):
                return {key: tensor for path in paths for key, tensor in self._read(path).items()}
        raise InputError(f"{self.name} has no {' or '.join(files)}. Download or train it again.")

    def _fetch(self, file: str) -> list[Path]:
        repository = self.repository
        names = repository.weight_files(file)
        repository.fetch(names)
        return [repository.folder / name for name in names] if repository.has(names[0]) else []

    def _read(self, path: Path) -> dict[str, Tensor]:
        where = f"{path.name} of {self.name}"
        try:
            content = load_file(path) if path.suffix == ".safetensors" else load_plain(path, where)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{where} is cut short or damaged ({error}). Download or train it again.") from None
        if not isinstance(content, Mapping) or not all(
            isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()
        ):
            raise InputError(f"{where} must hold named tensors, and nothing else.")
        return dict(content)


def load_plain(path: Path, where: str) -> Any:
    """What torch saved, if that is just tensors and plain values."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:  # torch's own message advises loading it unsafely
        raise InputError(
            f"{where} is damaged, or holds objects that only running its code would load. "
            "It may hold just tensors and plain settings."
        ) from None
    except Exception as error:  # torch has no one type for a file that it cannot read
        reason = first_line(error).partition(". ")[0]
        raise InputError(f"{where} is cut short or damaged ({reason}). Download or train it again.") from None
