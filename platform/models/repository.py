"""The files of one folder or hub repository."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from outrider.platform.errors import InputError

Headers = dict[str, tuple[Path, tuple[int, ...], str]]  # each tensor's file, shape and type

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
        if path.is_file():
            raise InputError(f"{name} is a file. Give the folder that holds config.json and the safetensors weights.")
        self.folder = path.resolve() if path.is_dir() else _download(name, _SMALL_FILES)
        self.revision = None if path.is_dir() else self.folder.name

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def fetch(self, files: list[str]) -> None:
        """Downloads those of the files that a hub repository has and the cache lacks."""
        if self.revision and not all(map(self.has, files)):
            _download(self.name, files, self.revision)

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            values = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            raise InputError(f"{self.name} has no {file}, so it is not a transformers checkpoint.") from None
        except (OSError, ValueError) as error:
            raise InputError(f"{file} of {self.name} cannot be read ({error}). Download it again.") from None
        if not isinstance(values, dict):
            raise InputError(f"{file} of {self.name} must hold a JSON object.")
        return values

    def headers(self, single: str) -> Headers:
        """Of the weights in `single`, or in its shards. This fetches them, and checks that their files are whole."""
        names = self.weight_files(single)
        self.fetch(names)
        headers = {}
        for path in (self.folder / name for name in names):
            if not path.exists():
                fix = "Only safetensors weights are read: convert it with transformers' save_pretrained."
                raise InputError(f"{self.name} has no {path.name}. {fix if path.name == single else 'Download it.'}")
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is not a dict)
                        part = file.get_slice(key)
                        headers[key] = (path, tuple(part.get_shape()), part.get_dtype())
            except (SafetensorError, OSError) as error:
                raise InputError(
                    f"{path.name} of {self.name} is cut short or damaged ({error}). "
                    f"Delete {path.resolve()} and download it again."
                ) from None
        if not headers:
            raise InputError(f"The weights of {self.name} hold no tensors. Download them again.")
        return headers

    def weight_files(self, single: str) -> list[str]:
        index = f"{single}.index.json"
        if self.has(single) or not self.has(index):
            return [single]
        places = self.read_json(index).get("weight_map")
        if not places or not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise InputError(f"{index} of {self.name} does not say which files hold the weights. Download it again.")
        return sorted(set(places.values()))


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from outrider.platform.models.hub import download  # a local folder must load under any version of huggingface_hub

    return download(name, patterns, revision)
