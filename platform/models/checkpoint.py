"""A model's files, in a folder or on the hub. Everything but the weights is read first, so refusals come early."""

import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from outrider.platform.errors import InputError
from outrider.platform.models.hub import download

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_UNLIMITED = 1 << 20  # the window of a model that states none


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        path = Path(name).expanduser()
        if path.is_file():
            raise InputError(f"{name} is a file. Give the folder that holds config.json and the safetensors weights.")
        self._local = path.is_dir()
        self.folder = path.resolve() if self._local else download(name, _SMALL_FILES)
        settings = self._read_json("config.json")
        if quantized := settings.get("quantization_config"):
            raise InputError(
                f"{name} is quantised with {quantized.get('quant_method', 'another library')}, which is not supported. "
                "Use the 16-bit checkpoint, with quantization set to int8 or int4 if it should be smaller."
            )
        try:
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # transformers has no one type for a config that it cannot read
            raise InputError(f"transformers cannot read the config of {name}: {first_line(error)}") from None
        text = self.config.get_text_config()
        self.vocabulary: int = getattr(text, "vocab_size", 0)
        self.window: int = getattr(text, "max_position_embeddings", None) or _UNLIMITED

    @property
    def revision(self) -> str | None:
        return None if self._local else self.folder.name

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """Every end token that the config or the generation config declares."""
        declared = [getattr(self.config.get_text_config(), "eos_token_id", None)]
        if (self.folder / "generation_config.json").exists():
            declared.append(self._read_json("generation_config.json").get("eos_token_id"))
        return frozenset(id for ids in declared if ids is not None for id in (ids if isinstance(ids, list) else [ids]))

    @cached_property
    def tensors(self) -> dict[str, tuple[Path, tuple[int, ...], str]]:
        """Each tensor's file, shape and type. This fetches the weights, and checks that their files are whole."""
        sharded = (self.folder / _INDEX).exists() and not (self.folder / _SINGLE).exists()
        names = sorted(set(self._read_json(_INDEX).get("weight_map", {}).values())) if sharded else [_SINGLE]
        if not self._local and not all((self.folder / name).exists() for name in names):
            download(self.name, names, self.revision)
        tensors = {}
        for path in (self.folder / name for name in names):
            if not path.exists():
                raise InputError(f"{self.name} has no {path.name}. Only safetensors weights are read.")
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is not a dict)
                        part = file.get_slice(key)
                        tensors[key] = (path, tuple(part.get_shape()), part.get_dtype())
            except (SafetensorError, OSError) as error:
                raise InputError(
                    f"{path.name} of {self.name} is cut short or damaged ({error}). "
                    f"Delete {path.resolve()} and download it again."
                ) from None
        return tensors

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type in which the largest tensor is stored."""
        _, _, stored = max(self.tensors.values(), key=lambda entry: torch.Size(entry[1]).numel())
        with suppress(KeyError):
            return {"F32": torch.float32, "F64": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}[stored]
        raise InputError(
            f"{self.name} stores its weights as {stored}, which is not supported. Use a 16-bit checkpoint."
        )

    def read(self, key: str, *shape: int) -> torch.Tensor:
        """A view of the file, which is mapped anew for each tensor so that none stays resident once it is dropped."""
        if key not in self.tensors:
            raise InputError(f"{self.name} has no tensor {key}, which its config calls for.")
        path, found, _ = self.tensors[key]
        if found != shape:
            raise InputError(f"{key} of {self.name} has shape {found}, but its config calls for {shape}.")
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def _read_json(self, file: str) -> dict[str, Any]:
        try:
            values = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            raise InputError(f"{self.name} has no {file}, so it is not a transformers checkpoint.") from None
        except (OSError, ValueError) as error:
            raise InputError(f"{file} of {self.name} cannot be read ({error}). Download it again.") from None
        if not isinstance(values, dict):
            raise InputError(f"{file} of {self.name} must hold a JSON object.")
        return values


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
