"""A decoder: which models, which method, and where they run. It is what a decoder file holds."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from outrider.platform.errors import InputError
from outrider.platform.files import read_settings, write_atomically
from outrider.platform.schema import Checked, build, option

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DecoderConfig(Checked):
    model: str
    method: str = "auto"
    draft: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    placement: Literal["local", "ray"] = "local"
    devices: int = option(1, "Devices in all. With 2, target and drafter each have their own", low=1, high=2)
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: dict[Literal["target", "draft"], Literal["none", "int8", "int4"] | None] = field(default_factory=dict)
    backend: Literal["auto", "torch", "c"] = "auto"
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    threads: int | None = option(None, "CPU threads; by default one for each core", low=1, high=256)
    cache_tokens: int | None = option(None, "Slots in the KV cache; by default sized from memory", low=2, high=1 << 30)
    max_batch: int = option(64, "Requests that are decoded together", low=1, high=4096)
    prefill_chunk: int = option(256, "Prompt tokens in one pass", low=1, high=16384)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.devices > 1 and self.placement != "ray":
            raise InputError(f"devices: {self.devices} needs placement: ray, since one process drives one device.")

    @classmethod
    def from_values(cls, values: Mapping[str, Any], folder: Path | None = None) -> "DecoderConfig":
        """With `folder`, a model that names a folder inside it means that one."""
        config = build(cls, values, "decoder setting")
        return config._anchored(folder) if folder else config

    @classmethod
    def read(cls, path: str | Path) -> "DecoderConfig":
        values = read_settings(Path(path), FORMAT_VERSION)
        try:
            return cls.from_values(
                {key: value for key, value in values.items() if value is not None}, Path(path).parent
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def overridden(self, changes: Mapping[str, Any]) -> "DecoderConfig":
        """Options are merged one by one. Those of the old method are dropped if the method changes."""
        kept = self.options if changes.get("method", self.method) == self.method else {}
        changed = self.from_values(dataclasses.asdict(self) | {"options": {}} | dict(changes))
        return dataclasses.replace(changed, options=kept | changed.options)

    def values(self) -> dict[str, Any]:
        """The method, and every setting that differs from its default."""
        defaults = dataclasses.asdict(DecoderConfig(model="", method=""))
        return {key: value for key, value in dataclasses.asdict(self).items() if value != defaults[key]}

    def write(self, path: Path) -> None:
        """Folders are written in full, since a relative one would be read back from beside the file."""
        values = {"version": FORMAT_VERSION, **self._anchored(Path()).values()}
        write_atomically(path, yaml.safe_dump(values, sort_keys=False))

    def _anchored(self, folder: Path) -> "DecoderConfig":
        local: dict[str, Any] = {
            role: str((folder / name).resolve())
            for role, name in (("model", self.model), ("draft", self.draft))
            if name and (folder / name).is_dir()
        }
        return dataclasses.replace(self, **local)
