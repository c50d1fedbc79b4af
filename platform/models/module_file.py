"""The published file of a speculative-pipeline-decoding module, checked against its target before anything loads."""

import os
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.platform.errors import InputError
from outrider.platform.format_version import refuse_newer_version
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import check_native
from outrider.platform.models.module_weights import ModuleWeights
from outrider.platform.models.weight_files import load_plain
from outrider.platform.schema import Checked, build, option

FILE_NAME = "module.pt"
FORMAT_VERSION = 1  # `outrider_format` in the config of a module that was trained here
_VERSIONS = (11, 12)  # of the published layout


def is_module(name: str) -> bool:
    """Whether `name` means a module rather than a draft model. It opens no file."""
    path = _path(name)
    return bool(_candidates(path)) if path.is_dir() else path.suffix == ".pt"


@dataclass(frozen=True, kw_only=True)
class _Config(Checked):
    """The settings in the file that bear on decoding."""

    hidden_size: int
    vocab_size: int
    num_stages: int = option(1, "Stages of the pipeline", low=1)
    num_spec_layers: int = option(1, "The module's own decoder layers", low=1)
    aggr_feature_bound: list[int]
    stage_layers: list[int] | str | None = None
    draft_token_ids: list[int] | None = None
    trained_with_use_deepest: bool = False
    base_model_path: str | None = None


class ModuleFile:
    """It holds no weights, so it is cheap to make and to send."""

    def __init__(self, name: str, target: Checkpoint) -> None:
        check_native(target, "A pipeline module")
        self.name, self.target = name, target
        self._path = self._find()
        settings, tensors = self._open()
        config = self._check_config(settings)
        self.stage_layers = self._stage_layers(config)
        self.anchors = self._anchors(config)  # level i reads the inputs of the first i + 1 of these layers
        self.token_ids = self._token_ids(config)  # the target's id for each row of a reduced head
        self.layers = config.num_spec_layers
        self.use_deepest = config.trained_with_use_deepest
        self.weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self._view(tensors).check_all()

    def weights(self) -> ModuleWeights:
        return self._view(self._open()[1])

    def _view(self, tensors: dict[str, Tensor]) -> ModuleWeights:
        vocabulary = len(self.token_ids) if self.token_ids else self.target.vocabulary
        return ModuleWeights(self.name, tensors, self.target, self.layers, len(self.anchors), vocabulary)

    def _find(self) -> Path:
        path = _path(self.name)
        found = _candidates(path) if path.is_dir() else [path] * path.is_file()
        if not found:
            raise InputError(f"There is no module at {self.name}. Give a .pt file, or make one: outrider train spd.")
        if len(found) > 1:
            raise InputError(f"{self.name} holds several modules ({', '.join(p.name for p in found)}). Name one.")
        return found[0].resolve()

    def _open(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        match load_plain(self._path, self.name):
            case {"config": dict(settings), "state_dict": dict(tensors)} if all(map(torch.is_tensor, tensors.values())):
                return settings, tensors
        raise InputError(f"{self.name} is not a pipeline module, which holds a `config` and a `state_dict` of tensors.")

    def _check_config(self, settings: dict[str, Any]) -> _Config:
        refuse_newer_version(self.name, settings.get("outrider_format"), FORMAT_VERSION)
        version = settings.get("version")
        if type(version) is not int or version not in _VERSIONS:
            raise InputError(
                f"{self.name} has format version {version}, whose weights do not fit the versions that are read, "
                "11 and 12. Get one of those, or make one: outrider train spd."
            )
        known = {field.name: settings[field.name] for field in fields(_Config) if field.name in settings}
        try:
            config = build(_Config, known, "setting")
        except InputError as error:
            raise InputError(f"The config in {self.name} is faulty. {error}") from None
        for size in ("hidden_size", "vocab_size"):
            if (own := getattr(config, size)) != (expected := getattr(self.target.config, size)):
                raise self._foreign(config, f"its {size} is {own}, not {expected}")
        return config

    def _stage_layers(self, config: _Config) -> list[int]:
        counts, stages, total = config.stage_layers, config.num_stages, self.target.config.num_hidden_layers
        if not counts:
            if total % stages:
                raise self._foreign(config, f"{total} layers do not make its {stages} equal stages")
            return [total // stages] * stages
        if isinstance(counts, str):
            counts = [int(part) if part.strip().isdecimal() else 0 for part in counts.strip("; ").split(";")]
        if len(counts) != stages or min(counts) < 1:
            raise self._faulty(f"stage_layers must be {stages} positive counts, not {config.stage_layers!r}")
        if sum(counts) != total:
            raise self._foreign(config, f"its stages hold {sum(counts)} layers, not {total}")
        return counts

    def _anchors(self, config: _Config) -> list[int]:
        anchors, total = config.aggr_feature_bound, self.target.config.num_hidden_layers
        if anchors[:1] != [0] or not _ascends(anchors):
            raise self._faulty(f"aggr_feature_bound must ascend from 0, not be {anchors}")
        if anchors[-1] > total:
            raise self._foreign(config, f"it reads the output of layer {anchors[-1]}, and there are {total}")
        return anchors

    def _token_ids(self, config: _Config) -> list[int] | None:
        ids = config.draft_token_ids
        if ids is not None and not (ids and _ascends([-1, *ids, config.vocab_size])):
            raise self._faulty(f"draft_token_ids must be ascending token ids below {config.vocab_size}")
        return ids

    def _faulty(self, fault: str) -> InputError:
        return InputError(f"The config in {self.name} is faulty: {fault}.")

    def _foreign(self, config: _Config, evidence: str) -> InputError:
        return InputError(
            f"{self.name} was trained for {config.base_model_path or 'another model'}, and does not fit "
            f"{self.target.name}: {evidence}. Make a module for this model: outrider train spd."
        )


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)


def _candidates(folder: Path) -> list[Path]:
    if (folder / FILE_NAME).is_file():
        return [folder / FILE_NAME]
    return [] if (folder / "config.json").exists() else sorted(folder.glob("*.pt"))


def _ascends(values: list[int]) -> bool:
    return all(before < after for before, after in pairwise(values))
