"""The variants of llama.cpp, each with its own server and the flags that suit it."""

import json
import os
import re
import shlex
from contextlib import ExitStack, closing
from dataclasses import dataclass

from outrider.platform.errors import InputError
from outrider.tuning.peers.base import Reply, Setting
from outrider.tuning.peers.llama_cpp.checkout import Checkout, run
from outrider.tuning.peers.llama_cpp.server import Server
from outrider.tuning.peers.llama_cpp.weights import gguf


@dataclass(frozen=True)
class Variant:
    flags: str = ""
    flags_variable: str | None = None
    usual_rows: int = 1  # the width of the pass that it spends most time in
    needs_draft: bool = False


VARIANTS = {
    "llama.cpp": Variant(),
    # The default, a match of 12 tokens and a draft of 48, seldom fires in a short reply and is dear when wrong.
    # Of the n-gram types, this one keeps no table between requests.
    "llama.cpp-lookup": Variant(
        "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
        "OUTRIDER_LLAMA_CPP_LOOKUP_FLAGS",
    ),
    # The fastest of the lengths and cut-offs that were timed with SmolLM2 on an AVX2 processor.
    "llama.cpp-draft": Variant(
        "--spec-type draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0.3",
        "OUTRIDER_LLAMA_CPP_DRAFT_FLAGS",
        usual_rows=4,
        needs_draft=True,
    ),
}
DRAFT_TYPES = {"int8": "q8_0", "int4": "q4_0"}
GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1}


class LlamaCpp:
    def __init__(self, setting: Setting, checkout: Checkout, weight_types: list[str]) -> None:
        self._setting = setting
        self._checkout = checkout
        self._check_device()
        self.variants = [name for name, variant in VARIANTS.items() if setting.draft or not variant.needs_draft]
        self.notes: dict[str, str] = {}
        self._servers: dict[str, Server] = {}

        widths = {VARIANTS[name].usual_rows for name in self.variants}
        fastest = {rows: self._fastest_type(weight_types, rows) for rows in widths}
        with ExitStack() as started:
            for name in self.variants:
                variant = VARIANTS[name]
                weight_type = fastest[variant.usual_rows]
                files = ["--model", str(gguf(checkout, setting.model, weight_type))]
                weights = f"{weight_type} weights"
                if variant.needs_draft and setting.draft:
                    draft_type = DRAFT_TYPES[setting.draft_quantization] if setting.draft_quantization else weight_type
                    files += ["--spec-draft-model", str(gguf(checkout, setting.draft, draft_type))]
                    weights += f", {draft_type} drafter"
                flags = self._flags(variant)
                server = self._servers[name] = started.enter_context(closing(Server(checkout.server, files + flags)))
                self.notes[name] = f"llama.cpp {server.version()}, {weights}, {shlex.join(flags)}"
            self._started = started.pop_all()

    def decode(self, variant: str, prompt: list[int], max_tokens: int) -> Reply:
        server = self._servers[variant]
        request = {"prompt": prompt, "n_predict": max_tokens, "ignore_eos": not self._setting.end_ids}
        passes_before = server.passes()
        answer = server.complete(request | GREEDY | {"cache_prompt": False, "return_tokens": True})
        # The server's two clocks meet where the first token is sampled, and it drafts only after that.
        timings = answer["timings"]
        passes = server.passes() - passes_before
        return Reply(answer["tokens"], timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000, passes)

    def close(self) -> None:
        self._started.close()

    def _flags(self, variant: Variant) -> list[str]:
        setting = self._setting
        context = setting.context + 2  # the server keeps two places spare when it drafts
        flags = ["--threads", str(setting.threads), "--threads-batch", str(setting.threads)]
        flags += ["--ctx-size", str(context), "--batch-size", str(max(context, 2048))]  # a prompt is one call
        flags += ["--parallel", "1", "--cache-ram", "0", "--fit", "off"]
        # On a CPU its flash attention decodes about 5% slower.
        flags += ["--device", "none", "--flash-attn", "off"] if setting.device == "cpu" else ["--gpu-layers", "all"]
        # A request cannot name end tokens, but a vocabulary has three places for them.
        ends = zip(("eos", "eot", "eom"), setting.end_ids, strict=False)
        if overrides := ",".join(f"tokenizer.ggml.{key}_token_id=int:{token}" for key, token in ends):
            flags += ["--override-kv", overrides]
        flags += variant.flags.split()
        for variable in filter(None, ("OUTRIDER_LLAMA_CPP_FLAGS", variant.flags_variable)):
            flags += shlex.split(os.environ.get(variable, ""))
        return flags

    def _fastest_type(self, weight_types: list[str], rows: int) -> str:
        """One row and several go through different kernels, which need not favour the same type."""

        def best_rate(weight_type: str) -> float:
            model = gguf(self._checkout, self._setting.model, weight_type)
            flags = f"--n-prompt {rows} --n-gen 0 --repetitions 5 --threads {self._setting.threads} --output json"
            flags += " --device none" if self._setting.device == "cpu" else ""
            (result,) = json.loads(run("time a pass", self._checkout.bench, "--model", model, *flags.split()))
            return max(result["samples_ts"])

        return max(weight_types, key=best_rate) if len(weight_types) > 1 else weight_types[0]

    def _check_device(self) -> None:
        """A build without the device would fall back to the CPU, and lose unfairly."""
        if self._setting.device == "cpu":
            return
        if not re.search(r"^\s+\w+\d: ", run("list devices", self._checkout.server, "--list-devices"), re.MULTILINE):
            raise InputError(
                f"The llama.cpp in LLAMA_CPP_DIR cannot use {self._setting.device}. "
                "Build it for that device, as with `benchmarks/build_llama_cpp.sh DIR -DGGML_CUDA=ON`."
            )
