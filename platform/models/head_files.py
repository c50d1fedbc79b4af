"""The files of something that was trained to draft for one target. Reading them never runs code."""

from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from outrider.platform.errors import InputError
from outrider.platform.models.repository import Repository, local_path
from outrider.platform.models.source import ModelSource
from outrider.platform.models.weight_files import load_state_dict
from outrider.platform.models.wrapper_prefixes import unwrapped_names


class HeadFiles:
    """A folder or a hub repository, which is read only as far as it is asked."""

    def __init__(self, source: ModelSource | str) -> None:
        self.source = ModelSource.of(source)
        self.name = self.source.name

    @cached_property
    def repository(self) -> Repository:
        return Repository(self.source)

    @property
    def revision(self) -> str | None:
        """The hub commit, or None for a local folder or file."""
        return None if local_path(self.name).is_file() else self.repository.revision

    @cached_property
    def config(self) -> dict[str, Any]:
        """What config.json holds, or nothing if there is none."""
        is_file = local_path(self.name).is_file()
        return {} if is_file or not self.repository.has("config.json") else self.repository.read_json("config.json")

    def tensors(self, *files: str) -> dict[str, Tensor]:
        """`stored_tensors`, without what a wrapper such as DDP added to their names."""
        stored = self.stored_tensors(*files)
        return {usual: stored[name] for name, usual in unwrapped_names(stored, is_native=False).items()}

    def stored_tensors(self, *files: str) -> dict[str, Tensor]:
        """Of the first of these files that there is, whole or in shards. They are mapped into memory, not copied."""
        paths = self.repository.weight_paths(*files)
        return {key: tensor for path in paths for key, tensor in self._read(path).items()}

    def _read(self, path: Path) -> dict[str, Tensor]:
        where = f"{path.name} of {self.name}"
        try:
            return load_file(path) if path.suffix == ".safetensors" else load_state_dict(path, where)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{where} is cut short or damaged ({error}). Download or train it again.") from None
