"""The llama.cpp peer: `llama-server` without speculation, with n-gram lookup, and with a draft model.

Each variant has its own server process. A GGUF model runs from its own file. Any other checkpoint is converted by
llama.cpp's tools, and cached. The peer reads these environment variables:

    LLAMA_CPP_DIR                     a source checkout with its `build/bin`
    OUTRIDER_LLAMA_CPP_WEIGHTS        `bf16` or `f16`; if unset, a short probe picks one for each variant
    OUTRIDER_LLAMA_CPP_FLAGS          more flags for every server; if a flag is repeated, the last value counts
    OUTRIDER_LLAMA_CPP_LOOKUP_FLAGS   more flags for `llama.cpp-lookup`
    OUTRIDER_LLAMA_CPP_DRAFT_FLAGS    more flags for `llama.cpp-draft`
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Self

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import atomic_path, cache_dir
from outrider.tuning.bench.peers.base import PeerConfig, PeerOutput, peer_failure, peer_timeout, seconds_until

_BUILD_HINT = "Run `benchmarks/build_llama_cpp.sh DIR` and set LLAMA_CPP_DIR to DIR."


@dataclass(frozen=True)
class LlamaCppBuild:
    """The paths of llama.cpp's converter and programs."""

    converter: Path
    server: Path
    bench: Path
    quantize: Path

    @classmethod
    def find(cls) -> Self:
        if not (named := os.environ.get("LLAMA_CPP_DIR")):
            raise InputError(f"The llama.cpp peer needs a build made on this machine. {_BUILD_HINT}")
        root = Path(named).expanduser().absolute()
        programs = [root / "build" / "bin" / f"llama-{name}" for name in ("server", "bench", "quantize")]
        files = [root / "convert_hf_to_gguf.py", *programs]
        for file in files:
            if not file.is_file():
                raise InputError(f"LLAMA_CPP_DIR lacks {file}. {_BUILD_HINT}")
        if find_spec("sentencepiece") is None:
            raise InputError("llama.cpp's converter needs sentencepiece. Run `pip install 'outrider[peers]'`.")
        return cls(*files)


def _environment() -> dict[str, str]:
    """This process's environment, without the variables through which llama.cpp would take unrecorded flags."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_"))}


def run_tool(purpose: str, *command: str | Path, deadline: float | None = None) -> str:
    """Runs one of llama.cpp's tools and returns its standard output."""
    try:
        process = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            env=_environment(),
            timeout=seconds_until(deadline),
        )
    except subprocess.TimeoutExpired:
        raise peer_timeout("llama.cpp", purpose) from None
    if process.returncode:
        raise peer_failure("llama.cpp", purpose, process.stderr)
    return process.stdout


CONVERTER_TYPES = ("bf16", "f16", "q8_0")


def convert_to_gguf(build: LlamaCppBuild, model: Path, weight_type: str, deadline: float | None = None) -> Path:
    """The cached GGUF file of a checkpoint folder, which is converted if need be. A GGUF file is used as it is."""
    if model.is_file():
        return model
    path = cache_dir() / "gguf" / f"{_fingerprint(build, model)}-{weight_type}.gguf"
    if path.exists():
        return path
    purpose = f"convert {model} to {weight_type}"
    with atomic_path(path) as partial:
        if weight_type in CONVERTER_TYPES:
            command = sys.executable, build.converter, model, "--outtype", weight_type, "--outfile", partial
            run_tool(purpose, *command, deadline=deadline)
        else:
            source = convert_to_gguf(build, model, "bf16", deadline)
            run_tool(purpose, build.quantize, source, partial, weight_type, deadline=deadline)
    return path


def _fingerprint(build: LlamaCppBuild, folder: Path) -> str:
    """A cache key that changes with the model's identity or the converter's source."""
    from outrider.platform.checkpoints.identity import model_identity  # imports torch, which `check_peer` must not

    return hashlib.sha256(build.converter.read_bytes() + model_identity(str(folder)).encode()).hexdigest()[:16]


HOST = "127.0.0.1"
START_TIMEOUT_S = 600


class LlamaServer:
    """A `llama-server` process on a loopback port. The server never outlives this process."""

    def __init__(self, program: Path, flags: list[str], deadline: float | None = None) -> None:
        with ExitStack() as stack:
            log = stack.enter_context(NamedTemporaryFile(prefix="llama-server-", suffix=".log"))
            self._log = Path(log.name)
            command = [str(program), *flags, "--host", HOST, "--port", "0", "--offline", "--no-ui", "--metrics"]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=_environment())
            stack.callback(_kill, process)
            self.pid = process.pid
            # If this process is killed, no clean-up runs. The pipe still closes, and this shell then ends the server.
            guard = subprocess.Popen(["sh", "-c", f"read _; kill {process.pid}"], stdin=subprocess.PIPE)
            stack.callback(_kill, guard)
            self._port = self._await_port(process, deadline)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self._port}"

    def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        return json.loads(self._request("POST", "/completion", json.dumps(request)))

    def version(self) -> str:
        return json.loads(self._request("GET", "/props"))["build_info"]

    def passes(self) -> int:
        """The target model's forward passes since the server started."""
        lines = self._request("GET", "/metrics").splitlines()
        metrics = dict(line.rsplit(" ", 1) for line in lines if line.startswith("llamacpp:"))
        return int(float(metrics["llamacpp:n_decode_total"]))

    def close(self) -> None:
        self._finalizer()

    def _await_port(self, process: subprocess.Popen[bytes], deadline: float | None) -> int:
        """Waits for the server to log its port, which it does once the models are loaded."""
        hung_at = time.monotonic() + START_TIMEOUT_S
        while process.poll() is None and time.monotonic() < hung_at:
            if found := re.search(r"listening on http://[\d.]+:(\d+)\s", self._read_log()):
                return int(found[1])
            if seconds_until(deadline) == 0:
                raise peer_timeout("llama.cpp", "start its server")
            time.sleep(0.05)
        raise peer_failure("llama.cpp", "start its server", self._read_log())

    def _request(self, method: str, path: str, body: str | None = None) -> str:
        try:
            with closing(HTTPConnection(HOST, self._port)) as connection:
                connection.request(method, path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise peer_failure("llama.cpp", f"answer {path} ({error})", self._read_log()) from error
        if response.status != 200:
            raise peer_failure("llama.cpp", f"answer {path} ({text})", self._read_log())
        return text

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace")


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kills without a graceful exit: a server has no state to save, and may be in the middle of a long pass."""
    process.kill()
    process.communicate()


@dataclass(frozen=True)
class LlamaCppVariant:
    """One way to run `llama-server`."""

    flags: str = ""
    flags_variable: str | None = None
    typical_width: int = 1  # the rows in the forward pass that takes most of its time
    needs_draft: bool = False


VARIANTS = {
    "llama.cpp": LlamaCppVariant(),
    # The default, a match of 12 tokens and a draft of 48, seldom matches in a short reply, and a miss is costly.
    # Of the n-gram types, this one keeps no table between requests.
    "llama.cpp-lookup": LlamaCppVariant(
        "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
        "OUTRIDER_LLAMA_CPP_LOOKUP_FLAGS",
    ),
    # The fastest of the lengths and cut-offs that were timed with SmolLM2 on an AVX2 processor.
    "llama.cpp-draft": LlamaCppVariant(
        "--spec-type draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0.3",
        "OUTRIDER_LLAMA_CPP_DRAFT_FLAGS",
        typical_width=4,
        needs_draft=True,
    ),
}
DRAFT_TYPES = {"int8": "q8_0", "int4": "q4_0"}
GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1}


def _type_label(model: Path, weight_type: str) -> str:
    return model.name if model.is_file() else weight_type


class LlamaCppPeer:
    """Runs a `llama-server` for each variant."""

    def __init__(
        self,
        config: PeerConfig,
        build: LlamaCppBuild,
        weight_types: Sequence[str],
        variants: Mapping[str, LlamaCppVariant] = VARIANTS,
    ) -> None:
        self._config = config
        self._build = build
        self._check_device()
        self.variants = [name for name, variant in variants.items() if config.draft or not variant.needs_draft]
        self.notes: dict[str, str] = {}
        self._servers: dict[str, LlamaServer] = {}

        widths = {variants[name].typical_width for name in self.variants}
        fastest = {rows: self._fastest_type(weight_types, rows) for rows in widths}
        with ExitStack() as started:
            for name in self.variants:
                variant = variants[name]
                weight_type = fastest[variant.typical_width]
                files = ["--model", str(convert_to_gguf(build, config.model, weight_type, config.deadline))]
                weights = f"{_type_label(config.model, weight_type)} weights"
                if variant.needs_draft and config.draft:
                    draft_type = DRAFT_TYPES[config.draft_quantization] if config.draft_quantization else weight_type
                    draft = convert_to_gguf(build, config.draft, draft_type, config.deadline)
                    files += ["--spec-draft-model", str(draft)]
                    weights += f", {_type_label(config.draft, draft_type)} drafter"
                flags = self._flags(variant)
                server = LlamaServer(build.server, files + flags, config.deadline)
                self._servers[name] = started.enter_context(closing(server))
                self.notes[name] = f"llama.cpp {server.version()}, {weights}, {shlex.join(flags)}"
            self._started = started.pop_all()

    def decode(self, variant: str, prompt: list[int], max_tokens: int) -> PeerOutput:
        server = self._servers[variant]
        request = {"prompt": prompt, "n_predict": max_tokens, "ignore_eos": not self._config.end_ids}
        passes_before = server.passes()
        answer = server.complete(request | GREEDY | {"cache_prompt": False, "return_tokens": True})
        # `prompt_ms` ends and `predicted_ms` begins when the first token is sampled. Drafting starts after that.
        timings = answer["timings"]
        passes = server.passes() - passes_before
        return PeerOutput(answer["tokens"], timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000, passes)

    def close(self) -> None:
        self._started.close()

    def _flags(self, variant: LlamaCppVariant) -> list[str]:
        config = self._config
        context = config.max_model_len + 2  # the server keeps two positions spare when it drafts
        flags = ["--threads", str(config.threads), "--threads-batch", str(config.threads)]
        flags += ["--ctx-size", str(context), "--batch-size", str(max(context, 2048))]  # one pass for a prompt
        flags += ["--parallel", "1", "--cache-ram", "0", "--fit", "off"]
        # On a CPU, llama.cpp's flash attention decodes about 5% slower.
        flags += ["--device", "none", "--flash-attn", "off"] if config.device == "cpu" else ["--gpu-layers", "all"]
        # A request cannot name end tokens, but the GGUF metadata has three keys for them.
        ends = zip(("eos", "eot", "eom"), config.end_ids, strict=False)
        if overrides := ",".join(f"tokenizer.ggml.{key}_token_id=int:{token}" for key, token in ends):
            flags += ["--override-kv", overrides]
        flags += variant.flags.split()
        for variable in filter(None, ("OUTRIDER_LLAMA_CPP_FLAGS", variant.flags_variable)):
            flags += shlex.split(os.environ.get(variable, ""))
        return flags

    def _fastest_type(self, weight_types: Sequence[str], rows: int) -> str:
        """Times a pass of `rows` rows. One row and several rows use different kernels, which may favour other types."""

        def best_rate(weight_type: str) -> float:
            model = convert_to_gguf(self._build, self._config.model, weight_type, self._config.deadline)
            flags = f"--n-prompt {rows} --n-gen 0 --repetitions 5 --threads {self._config.threads} --output json"
            flags += " --device none" if self._config.device == "cpu" else ""
            command: list[str | Path] = [self._build.bench, "--model", model, *flags.split()]
            (result,) = json.loads(run_tool("time a pass", *command, deadline=self._config.deadline))
            return max(result["samples_ts"])

        has_choice = len(weight_types) > 1 and not self._config.model.is_file()
        return max(weight_types, key=best_rate) if has_choice else weight_types[0]

    def _check_device(self) -> None:
        """Refuses a build without the device, which would fall back to the CPU and lose unfairly."""
        if self._config.device == "cpu":
            return
        if not re.search(r"^\s+\w+\d: ", run_tool("list devices", self._build.server, "--list-devices"), re.MULTILINE):
            raise InputError(
                f"The llama.cpp in LLAMA_CPP_DIR cannot use {self._config.device}. "
                "Build it for that device, as with `benchmarks/build_llama_cpp.sh DIR -DGGML_CUDA=ON`."
            )
