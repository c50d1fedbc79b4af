"""The OpenVINO peer: OpenVINO GenAI on the CPU without speculation, with prompt lookup, and with a draft model.

OpenVINO's exporter needs an older transformers than outrider does, so OpenVINO runs in a subprocess, from a Python
environment of its own. Checkpoints are exported by `optimum-cli`, and cached. The peer reads these environment
variables:

    OUTRIDER_OPENVINO_PYTHON    the Python of an environment that `benchmarks/install_openvino.sh` made
    OUTRIDER_OPENVINO_WEIGHTS   `fp16`, which is the default, `int8` or `int4`
"""

import hashlib
import json
import os
import subprocess
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, Self

from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.core.files import cache_dir
from outrider.tuning.bench.peers.base import PeerConfig, PeerOutput, peer_failure, peer_timeout, seconds_until

_INSTALL_HINT = "Run `benchmarks/install_openvino.sh DIR` and set OUTRIDER_OPENVINO_PYTHON to DIR/bin/python."
_PACKAGES = ("openvino-genai", "optimum-intel", "nncf")
_PRINT_VERSIONS = "import sys; from importlib.metadata import version; print(*map(version, sys.argv[1:]))"

# OpenVINO's converter and NNCF report their use to Intel by default, both through `openvino_telemetry`.
NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "CI": "true",  # for versions of `openvino_telemetry` that lack that variable
    "NNCF_CI": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # for optimum
    "HF_HUB_OFFLINE": "1",  # every model is a local folder
}


@dataclass(frozen=True)
class OpenVinoEnvironment:
    """A Python environment that has OpenVINO GenAI and its exporter."""

    python: Path
    versions: dict[str, str]

    @classmethod
    def find(cls) -> Self:
        if not (named := os.environ.get("OUTRIDER_OPENVINO_PYTHON")):
            raise InputError(f"The OpenVINO peer needs a Python environment of its own. {_INSTALL_HINT}")
        python = Path(named).expanduser().absolute()
        try:
            printed = subprocess.check_output([python, "-I", "-c", _PRINT_VERSIONS, *_PACKAGES], stderr=subprocess.PIPE)
            return cls(python, dict(zip(_PACKAGES, printed.decode().split(), strict=True)))
        except (OSError, ValueError, subprocess.CalledProcessError):
            raise InputError(f"{python} is not a Python that has {', '.join(_PACKAGES)}. {_INSTALL_HINT}") from None

    def start(self, *arguments: str | Path, **streams: Any) -> subprocess.Popen[str]:
        """Starts Python with telemetry off. It is isolated, or this folder's modules would hide the real packages."""
        return subprocess.Popen([self.python, "-I", *arguments], env=os.environ | NO_TELEMETRY, text=True, **streams)


def export_path(environment: OpenVinoEnvironment, model: Path, weight_format: str) -> Path:
    """The cache folder of an export. Its name changes with the model's identity and the packages' versions."""
    from outrider.platform.checkpoints.identity import model_identity  # imports torch, which `check_peer` must not

    key = hashlib.sha256(json.dumps([environment.versions, model_identity(str(model))]).encode()).hexdigest()[:16]
    return cache_dir() / "openvino" / f"{key}-{weight_format}"


def export_model(
    environment: OpenVinoEnvironment, model: Path, weight_format: str, deadline: float | None = None
) -> Path:
    """The cached OpenVINO model of a checkpoint folder, which is exported if need be."""
    if (path := export_path(environment, model, weight_format)).exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        partial = Path(scratch) / "model"
        command = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "--task", "text-generation-with-past"]
        flags = ["--model", str(model), "--weight-format", weight_format]
        with environment.start(*command, *flags, partial, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                log, _ = process.communicate(timeout=seconds_until(deadline))
            except subprocess.TimeoutExpired:
                process.kill()
                raise peer_timeout("OpenVINO", f"export {model} as {weight_format}") from None
        if process.returncode:
            raise peer_failure("OpenVINO", f"export {model} as {weight_format}", log)
        if not path.exists():  # another process may have exported it meanwhile
            partial.rename(path)
    return path


class OpenVinoWorker:
    """A process that runs `openvino_worker.py`. It ends by itself if this process is killed, since its input closes."""

    def __init__(self, environment: OpenVinoEnvironment) -> None:
        with ExitStack() as stack:
            self._log = stack.enter_context(TemporaryFile("w+", errors="replace"))
            script = Path(__file__).with_name("openvino_worker.py")
            self._process = environment.start(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
            stack.callback(self._process.communicate)
            stack.callback(self._process.kill)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)

    def call(self, function: str, **arguments: Any) -> Any:
        assert self._process.stdout
        with suppress(BrokenPipeError):  # the worker has ended, and its log says why
            print(json.dumps({"function": function, "arguments": arguments}), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise self._failure(function)
        return json.loads(line)

    def close(self) -> None:
        self._finalizer()

    def _failure(self, function: str) -> OutriderError:
        self._process.wait()
        self._log.seek(0)
        return peer_failure("OpenVINO", f"run `{function}` (exit status {self._process.returncode})", self._log.read())


@dataclass(frozen=True)
class OpenVinoVariant:
    """One way to run OpenVINO GenAI's `LLMPipeline`."""

    generation: dict[str, Any] = field(default_factory=dict)  # fields of its `GenerationConfig`
    needs_draft: bool = False
    properties: dict[str, Any] = field(default_factory=dict)  # of the CPU plug-in, such as `KV_CACHE_PRECISION`


VARIANTS = {
    "openvino": OpenVinoVariant(),
    "openvino-lookup": OpenVinoVariant({"num_assistant_tokens": 3, "max_ngram_size": 3}),
    "openvino-draft": OpenVinoVariant({"num_assistant_tokens": 3}, needs_draft=True),
}


def runtime_properties(threads: int, variant: OpenVinoVariant) -> dict[str, Any]:
    """Without hyper-threading, OpenVINO would take fewer threads than it is given wherever vCPUs share a core."""
    properties = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    return properties | variant.properties


class OpenVinoPeer:
    """Runs a pipeline for each variant, all in one worker process."""

    def __init__(
        self,
        config: PeerConfig,
        environment: OpenVinoEnvironment,
        weight_format: str,
        variants: Mapping[str, OpenVinoVariant] = VARIANTS,
    ) -> None:
        if config.device != "cpu":
            raise InputError(f"The OpenVINO peer runs only on the CPU, and outrider is on {config.device}.")
        self._config = config
        self._variants = {
            name: variant for name, variant in variants.items() if config.draft or not variant.needs_draft
        }
        self.variants = list(self._variants)
        self.notes: dict[str, str] = {}
        self._pipelines: dict[str, int] = {}

        model, draft_format = (
            export_model(environment, config.model, weight_format, config.deadline),
            config.draft_quantization or "fp16",
        )
        with ExitStack() as started:
            self._worker = started.enter_context(closing(OpenVinoWorker(environment)))
            for name, variant in self._variants.items():
                facts = [f"OpenVINO GenAI {environment.versions['openvino-genai']}", f"{weight_format} weights"]
                draft, properties = None, runtime_properties(config.threads, variant)
                if variant.needs_draft and config.draft:
                    draft = str(export_model(environment, config.draft, draft_format, config.deadline))
                    facts.append(f"{draft_format} drafter")
                self._pipelines[name] = self._worker.call(
                    "load",
                    model=str(model),
                    draft=draft,
                    properties=properties,
                    prompt_lookup="max_ngram_size" in variant.generation,
                    max_model_len=config.max_model_len,
                )
                settings = (f"{key}={value}" for key, value in (properties | variant.generation).items())
                self.notes[name] = ", ".join([*facts, *settings])
            started.pop_all()

    def decode(self, variant: str, prompt: list[int], max_tokens: int) -> PeerOutput:
        request = {"prompt": prompt, "end_ids": self._config.end_ids}
        generation = self._variants[variant].generation | {"max_new_tokens": max_tokens}
        return PeerOutput(
            **self._worker.call("decode", pipeline=self._pipelines[variant], generation=generation, **request)
        )

    def close(self) -> None:
        self._worker.close()
