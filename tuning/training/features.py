"""The frozen target as a source of texts and features, and the cache of those features on disk."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from outrider.pipelines.engine.client import Job
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import OutriderError
from outrider.platform.core.files import atomic_path
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, OutputSpec, Readout, Segment
from outrider.platform.kv_cache.allocator import KVSlotAllocator
from outrider.platform.sampling.sampler import Sampler, derive_key
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.data import TargetFeatures, TrainingExample, TrainingText, common_prefix


@dataclass(eq=False)
class _Reply:
    """A text that is being written."""

    text: TrainingText
    sampler: Sampler
    slots: Int32Array  # for the longest that it may grow, so that it is never preempted
    fed: int = 0
    readouts: list[Readout] = field(default_factory=list)


class FeatureExtractor:
    def __init__(self, config: DecoderConfig, taps: Sequence[int]) -> None:
        self._config, self._taps = config, tuple(taps)

    @cached_property
    def _model(self) -> Model:
        """Loaded at first need, which never comes if everything is on disk."""
        checkpoint = Checkpoint(self._config.model_source)
        return load_model(checkpoint, plan_model(checkpoint, self._config, "target"))

    def generate(self, jobs: Mapping[str, Job]) -> Iterator[TrainingExample]:
        """Answers the jobs, which are given by key, and yields each as it ends."""
        if not jobs:
            return
        end_ids = Tokenizer(Checkpoint(self._config.model_source)).eos_token_ids
        waiting, table = deque(jobs.items()), KVSlotAllocator(self._model.num_kv_slots)
        running: list[_Reply] = []
        shared, opening = self._read_opening([prompt for prompt, _ in jobs.values()], table)
        while waiting or running:
            while waiting and len(running) < self._config.max_batch and not self._prefilling(running):
                key, (prompt, params) = waiting[0]
                rows = min(len(prompt) + params.max_tokens, self._model.max_model_len, self._model.num_kv_slots) - 1
                if rows - len(shared) > table.num_free:
                    break
                waiting.popleft()
                sampler = Sampler(params, derive_key(params.seed or 0, int(key, 16)), 0, len(prompt))
                slots = np.array([*shared, *table.allocate(rows - len(shared))], np.int32)
                running.append(
                    _Reply(TrainingText(key, list(prompt), len(prompt)), sampler, slots, len(shared), [*opening])
                )
            for reply in self._step(running, end_ids):
                running.remove(reply)
                table.free(reply.slots[len(shared) :].tolist())
                yield TrainingExample(reply.text, self._gather(reply.readouts))

    def generate_texts(self, jobs: Mapping[str, Job]) -> Iterator[TrainingText]:
        return (example.text for example in self.generate(jobs))

    @cached_property
    def hidden_size(self) -> int:
        return Checkpoint(self._config.model_source).config.get_text_config().hidden_size

    def extract(self, text: TrainingText) -> TargetFeatures:
        """What `write` gave with this text: bit for bit on the C back end, and up to rounding elsewhere.

        It takes the whole cache, so no `write` may be under way.
        """
        return self._gather(self._read(text, np.arange(len(text.tokens) - 1, dtype=np.int32)))

    def _read_opening(self, prompts: list[list[int]], table: KVSlotAllocator) -> tuple[Int32Array, list[Readout]]:
        """Runs once what all the prompts begin with. Returns its slots and its states."""
        tokens = common_prefix([prompt[:-1] for prompt in prompts])
        slots = np.array(table.allocate(len(tokens)), np.int32)
        return slots, self._read(TrainingText("", tokens, len(tokens) + 1), slots)

    def _read(self, text: TrainingText, slots: Int32Array) -> list[Readout]:
        starts = range(0, len(slots), self._config.prefill_chunk)
        return [_compact(*self._model.run([self._segment(text, slots, start)])) for start in starts]

    def _prefilling(self, running: list[_Reply]) -> bool:
        """Whether the next pass already has a chunk's worth of prompts."""
        return sum(max(0, reply.text.prompt_length - reply.fed) for reply in running) >= self._config.prefill_chunk

    def _step(self, running: list[_Reply], end_ids: frozenset[int]) -> list[_Reply]:
        """Runs one pass, and returns the replies that it ended."""
        segments = [self._segment(reply.text, reply.slots, reply.fed, reply.sampler) for reply in running]
        ended = []
        for reply, segment, readout in zip(running, segments, self._model.run(segments), strict=True):
            reply.fed += len(segment)
            reply.readouts.append(_compact(readout))
            if not readout.tokens:
                continue
            if (token := readout.tokens[0][0]) < 0:
                raise OutriderError("The target's logits were not finite. If its weights are sound, try float32.")
            reply.text.tokens.append(token)
            if reply.fed == len(reply.slots) or (token in end_ids and not reply.sampler.params.ignore_eos):
                ended.append(reply)
        return ended

    def _segment(self, text: TrainingText, slots: Int32Array, start: int, sampler: Sampler | None = None) -> Segment:
        stop = min(start + self._config.prefill_chunk, len(text.tokens), len(slots))
        rows = range(max(0, text.prompt_length - 1 - start), stop - start)
        draws = [sampler.metadata(text.tokens)] if sampler and rows else []
        want = OutputSpec(rows, draws, hidden_states=bool(rows), aux_hidden_layers=self._taps)
        return Segment(text.tokens[start:stop], range(start, stop), slots[start:stop], slots[:start], want)

    def _gather(self, readouts: list[Readout]) -> TargetFeatures:
        taps = {layer: torch.cat([readout.aux_hidden_states[layer] for readout in readouts]) for layer in self._taps}
        return TargetFeatures(
            taps, torch.cat([readout.hidden_states for readout in readouts if readout.hidden_states is not None])
        )


def _compact(readout: Readout) -> Readout:
    """In bfloat16, since a few channels of a residual stream can overflow float16."""
    taps = {layer: rows.to("cpu", torch.bfloat16) for layer, rows in readout.aux_hidden_states.items()}
    hidden = None if readout.hidden_states is None else readout.hidden_states.to("cpu", torch.bfloat16)
    return replace(readout, aux_hidden_states=taps, hidden_states=hidden)


FORMAT_VERSION = 1
_METADATA = {"outrider_format": str(FORMAT_VERSION)}
_OWN_NAME = re.compile(r"[0-9a-f]{16}\.safetensors|[0-9a-f]+\.partial")  # any other file is the user's
_HEADER_BYTES = 128  # at most, for each entry of a file's header


class FeatureStore:
    """A file of features for each text, within a budget of bytes. It is only a cache, so any file may be missing."""

    def __init__(self, folder: Path, aux_hidden_layers: Sequence[int]) -> None:
        self._folder, self._keys = folder, {layer: f"tap.{layer}" for layer in aux_hidden_layers}
        self._free_bytes = 0  # so the store is read-only until it is opened

    def open(self, budget: int, keys: Collection[str]) -> None:
        """Becomes the one writer. Deletes the unusable files, and then those over the budget, keeping `keys` first."""
        self._folder.mkdir(exist_ok=True)
        self._free_bytes = budget
        ours = (path for path in self._folder.iterdir() if _OWN_NAME.fullmatch(path.name))
        for path in sorted(ours, key=lambda path: (path.stem not in keys, path.name)):
            if path == self._path(path.stem) and path.stem in self and path.stat().st_size <= self._free_bytes:
                self._free_bytes -= path.stat().st_size
            else:
                path.unlink()

    def __contains__(self, key: str) -> bool:
        try:
            with safe_open(self._path(key), "pt") as file:
                return file.metadata() == _METADATA and set(self._keys.values()) <= set(file.keys())
        except (OSError, SafetensorError):
            return False

    def get(self, key: str) -> TargetFeatures | None:
        if key not in self:
            return None
        with safe_open(self._path(key), "pt") as file:
            aux = {layer: file.get_tensor(name) for layer, name in self._keys.items()}
            return TargetFeatures(aux, file.get_tensor("hidden"))

    def put(self, key: str, features: TargetFeatures) -> None:
        """Stores the features if they fit. Nothing is evicted, since every epoch reads every text exactly once."""
        path = self._path(key)
        if path.exists():  # its text was lost in a kill, and may have come out differently this time
            self._free_bytes += path.stat().st_size
            path.unlink()
        aux = {self._keys[layer]: rows for layer, rows in features.aux_hidden_states.items()}
        if len(data := save(aux | {"hidden": features.final_hidden_states}, _METADATA)) <= self._free_bytes:
            with atomic_path(path, only_writer=True, sync=False) as partial:
                partial.write_bytes(data)
            self._free_bytes -= len(data)

    def fill(self, texts: Sequence[TrainingText], extractor: FeatureExtractor, progress: ProgressCallback) -> int:
        """Computes and stores the missing features that fit. Returns how many texts still have none."""
        missing = [text for text in texts if text.key not in self]
        for done, text in enumerate(missing):
            rows = len(self._keys) * (len(text.tokens) - 1) + len(text.reply)
            if 2 * rows * extractor.hidden_size + _HEADER_BYTES * (len(self._keys) + 2) <= self._free_bytes:
                progress("caching features", done, len(missing))
                self.put(text.key, extractor.extract(text))
        return sum(text.key not in self for text in missing)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"


@dataclass(frozen=True)
class FeatureDataset:
    """Texts with their features, which are read from the store, or recomputed if they did not fit there."""

    texts: list[TrainingText]
    store: FeatureStore
    extractor: FeatureExtractor
    device: str

    def example(self, text: TrainingText) -> TrainingExample:
        features = self.store.get(text.key) or self.extractor.extract(text)
        return TrainingExample(text, features.to(self.device))

    def __iter__(self) -> Iterator[TrainingExample]:
        return map(self.example, self.texts)
