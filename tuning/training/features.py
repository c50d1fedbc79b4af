"""The frozen target as a source of texts and features, and the cache of those features on disk."""

import re
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Piece
from outrider.pipelines.engine.request import ResumeState
from outrider.pipelines.workers.executor import ExecutorOverrides
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.files import atomic_path
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.data import TargetFeatures, TrainingExample, TrainingText, run_jobs

FORMAT_VERSION = 1
_METADATA = {"outrider_format": str(FORMAT_VERSION)}
_OWN_NAME = re.compile(r"[0-9a-f]{16}\.safetensors|[0-9a-f]+\.partial")  # any other file is the user's
_HEADER_BYTES = 128  # at most, for each entry of a file's header


class FeatureExtractor:
    """Runs the target in the engine, which returns its hidden states from the passes that generate the reply."""

    def __init__(self, config: DecoderConfig, aux_hidden_layers: Sequence[int]) -> None:
        self._config, self._layers = config, tuple(aux_hidden_layers)

    @cached_property
    def hidden_size(self) -> int:
        return Checkpoint(self._config.model_source).config.get_text_config().hidden_size

    @cached_property
    def _decoder(self) -> Decoder:
        """Made at first use, which never comes if everything is on disk. It leaves most of a GPU to the training."""
        config = replace(self._config, method="plain", options={}, draft=None, reward=None)
        decoder = Decoder(config, ExecutorOverrides(share_gpu=True))
        weakref.finalize(self, decoder.close)
        return decoder

    def generate(self, jobs: Mapping[str, Job]) -> Iterator[TrainingExample]:
        """Answers the jobs, which are given by key, and yields each text with its features as soon as it ends."""
        for text, piece in self._run(jobs, self._layers):
            yield TrainingExample(text, _features_of(piece))

    def generate_texts(self, jobs: Mapping[str, Job]) -> Iterator[TrainingText]:
        """As `generate`, with no features."""
        for text, _ in self._run(jobs, None):  # as a generator method it keeps `self`, and so the decoder, alive
            yield text

    def extract(self, text: TrainingText) -> TargetFeatures:
        """Recomputes what `generate` gave with a text: bit for bit on the C back end, and up to rounding elsewhere."""
        job = text.tokens[: text.prompt_length], SamplingParams(max_tokens=len(text.reply), ignore_eos=True)
        known = ResumeState(text.reply[:-1])
        [(_, piece)] = run_jobs(self._decoder, {text.key: job}, resume_from=known, aux_hidden_layers=self._layers)
        return _features_of(piece)

    def _run(self, jobs: Mapping[str, Job], layers: Sequence[int] | None) -> Iterable[tuple[TrainingText, Piece]]:
        """A logged request may ask for log-probabilities. They change no token, so they are not computed."""
        jobs = {key: (ids, replace(params, logprobs=None, prompt_logprobs=None)) for key, (ids, params) in jobs.items()}
        return run_jobs(self._decoder, jobs, aux_hidden_layers=layers) if jobs else ()


def _features_of(piece: Piece) -> TargetFeatures:
    assert piece.hidden_states
    return TargetFeatures(piece.hidden_states.aux, piece.hidden_states.final)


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
