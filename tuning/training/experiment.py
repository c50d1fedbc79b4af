"""What a training is asked for, and the fingerprints that tie a folder to it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.files import write_atomically
from outrider.platform.prompts import Prompt, fingerprint, requests_fingerprint
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.settings.yaml_files import dump_yaml, read_settings
from outrider.tuning.output.names import EXPERIMENT

FORMAT_VERSION = 2
VERSION_1_NAMES = "version_1_names"
_VERSION_1_SAMPLING = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "n", "logprobs"),
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "grammar", "prompt_logprobs"),
    *("cache_salt", "speculate", "trace"),
)


@dataclass(frozen=True)
class Experiment:
    kind: str
    decoder: DecoderConfig  # its method and options play no part
    prompts: list[Prompt]
    params: SamplingParams = field(default_factory=SamplingParams)
    raw: bool = False
    # The rest may change while the text is kept.
    options: Mapping[str, Any] = field(default_factory=dict)
    limit: int | None = None
    cache_bytes: int = 20 * 10**9
    workers: int = 1
    tracking: str | None = None

    def fingerprints(self, kind: str, target: Checkpoint) -> dict[str, str]:
        """Of each thing that decides the text, and of what is made from it."""
        params = replace(self.params, seed=(self.params.seed or 0) if self.params.temperature else 0)
        return {
            "kind": short_hash(kind),
            "model": model_fingerprint(self.decoder, target),
            "prompts": short_hash((fingerprint(self.prompts), self.raw, self.decoder.chat_template_kwargs)),
            "requests": short_hash(requests_fingerprint(self.prompts)),  # the rows' tools, schemas and settings
            "sampling": _sampling_fingerprint(params),
        }


def model_fingerprint(config: DecoderConfig, model: Checkpoint) -> str:
    """A hash of the model's identity, and of the settings that change what it writes."""
    return short_hash((model.identity, model.source.max_model_len, config.dtype, config.quantization.get("target")))


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _sampling_fingerprint(params: SamplingParams) -> str:
    """A field that is newer than version 1 counts only when it is set, so that adding one changes no stored hash."""
    values, defaults = vars(params), vars(SamplingParams())
    newer = sorted(name for name in values if name not in _VERSION_1_SAMPLING and values[name] != defaults[name])
    text = ", ".join(f"{name}={values[name]!r}" for name in (*_VERSION_1_SAMPLING, *newer))
    return hashlib.sha256(f"SamplingParams({text})".encode()).hexdigest()[:16]


def recorded_name(out: Path, identity: str) -> str:
    """What the runs in this folder call a model: its identity, unless version 1 had already named it."""
    stored = read_settings(out / EXPERIMENT, FORMAT_VERSION) if (out / EXPERIMENT).exists() else {}
    return str(stored.get(VERSION_1_NAMES, {}).get(identity, identity))


def write_fingerprints(out: Path, fingerprints: Mapping[str, Any]) -> None:
    write_atomically(out / EXPERIMENT, dump_yaml({"version": FORMAT_VERSION, **fingerprints}))
