"""The transformers peer: `generate` without speculation, with prompt lookup, and with an assistant model.

On a CPU, a short probe picks the dtypes and draft lengths, since no dtype is best for everything. Without bf16
instructions, bf16 is faster for one row, which is bound by memory, and many times slower for a prompt, which is bound
by arithmetic. So a request runs in two parts, each in its faster dtype: one forward pass for the first token, and then
`generate`.

`OUTRIDER_TRANSFORMERS_DTYPE` (`float32` or `bfloat16`) fixes the dtype, so that only one copy of the weights is loaded.
"""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, Cache, GenerationConfig, PreTrainedModel

from outrider.tuning.bench.peers.base import PeerConfig, PeerOutput


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@contextmanager
def timed_passes(model: torch.nn.Module, device: torch.device) -> Iterator[list[float]]:
    """Yields a list to which the seconds of each forward pass are appended."""
    starts: list[float] = []
    seconds: list[float] = []
    with (
        model.register_forward_pre_hook(lambda *_: starts.append(clock(device))),
        model.register_forward_hook(lambda *_: seconds.append(clock(device) - starts.pop())),
    ):
        yield seconds


def skip_cached_rows(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A forward pre-hook that drops cached rows. Assisted decoding feeds its whole input to the first pass."""
    if cached := kwargs["cache"].get_seq_length() - int(kwargs["position_ids"][0, 0]):
        kwargs = kwargs | {name: kwargs[name][:, cached:] for name in ("input_ids", "position_ids")}
    return args, kwargs


def cast_cache(cache: Cache, dtype: torch.dtype) -> None:
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)


def delegate_prefill(assistant: PreTrainedModel, prefill_model: PreTrainedModel) -> None:
    """Runs the assistant's prefill on its copy in another dtype, since an assistant cannot be given a cache."""
    own_forward = assistant.forward

    @functools.wraps(own_forward)  # `generate` reads the signature
    def forward(**inputs: Any) -> Any:
        if inputs["cache"].get_seq_length():
            return own_forward(**inputs)
        output = prefill_model(**inputs)
        cast_cache(output.cache, assistant.dtype)
        return output

    assistant.forward = forward


DRAFT_LENGTHS = (1, 3, 7)
PROMPT_ROWS = 128
LONG_ENOUGH_S = 0.25  # the set-up cost of a longer call is negligible, so such a call is timed only once


@dataclass(frozen=True)
class GeneratePlan:
    """The dtype and the draft length of a `generate` call."""

    dtype: torch.dtype
    draft_length: int = 0


@dataclass(frozen=True)
class DraftingEstimate:
    """The expected behaviour of a drafter, used to choose a draft length."""

    coverage: float  # the share of passes that get a draft
    acceptance: float  # the probability that a token is accepted, given that the tokens before it were
    step_s: float = 0.0


def fastest_prefill_dtype(dtypes: Iterable[torch.dtype], hidden_size: int) -> torch.dtype:
    """Times one matrix product of a layer's size, since a whole prompt in the wrong dtype can take a minute."""

    def cost(dtype: torch.dtype) -> float:
        rows = torch.ones(PROMPT_ROWS, hidden_size, dtype=dtype)
        weight = torch.ones(4 * hidden_size, hidden_size, dtype=dtype)
        return _best_time(lambda: torch.nn.functional.linear(rows, weight))

    return min(dtypes, key=cost)


def pass_seconds(model: PreTrainedModel, rows: int) -> float:
    tokens = torch.zeros(1, rows, dtype=torch.long)
    return _best_time(lambda: model(tokens))


def pass_costs(models: Mapping[torch.dtype, PreTrainedModel]) -> dict[GeneratePlan, float]:
    """The seconds of one forward pass of the target under each plan, including the plans without a draft."""
    costs = {}
    for dtype, model in models.items():
        pass_seconds(model, 1)  # brings the weights into memory
        for length in (0, *DRAFT_LENGTHS):
            costs[GeneratePlan(dtype, length)] = pass_seconds(model, length + 1)
    return costs


def plain_plan(costs: Mapping[GeneratePlan, float]) -> GeneratePlan:
    return min((plan for plan in costs if not plan.draft_length), key=costs.__getitem__)


def drafting_plan(costs: Mapping[GeneratePlan, float], drafting: DraftingEstimate) -> GeneratePlan:
    def seconds_per_token(plan: GeneratePlan) -> float:
        accepted = sum(drafting.acceptance**depth for depth in range(1, plan.draft_length + 1))
        drafted_s = costs[plan] + plan.draft_length * drafting.step_s
        round_s = drafting.coverage * drafted_s + (1 - drafting.coverage) * costs[GeneratePlan(plan.dtype)]
        return round_s / (1 + drafting.coverage * accepted)

    return min((plan for plan in costs if plan.draft_length), key=seconds_per_token)


def _best_time(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < LONG_ENOUGH_S:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


PLAIN, LOOKUP, ASSISTED = "transformers", "transformers-lookup", "transformers-assisted"

ACCELERATOR_DRAFT_LENGTHS = {PLAIN: 0, LOOKUP: 10, ASSISTED: 20}  # transformers' own suggestions

# Rough rates for chat prompts. They only rank draft lengths.
LOOKUP_DRAFTING = DraftingEstimate(coverage=0.5, acceptance=0.45)
ASSISTANT_ACCEPTANCE = 0.77


class TransformersPeer:
    """Runs transformers' `generate` in this process."""

    def __init__(self, config: PeerConfig, dtype_names: Sequence[str]) -> None:
        self._config = config
        self._device = torch.device(config.device)
        self._assistant: PreTrainedModel | None = None
        self.variants = [PLAIN, LOOKUP, ASSISTED] if config.draft else [PLAIN, LOOKUP]

        dtypes = [getattr(torch, name) for name in dtype_names]
        if self._device.type == "cpu":
            with _threads(config.threads):
                self._load_by_probe(dtypes)
        else:
            self._load_for_accelerator(dtypes[0])
        if self._assistant is not None:
            self._assistant.generation_config.num_assistant_tokens = self._plans[ASSISTED].draft_length
        self.notes = {variant: self._describe(variant) for variant in self.variants}

    def decode(self, variant: str, prompt: list[int], max_tokens: int) -> PeerOutput:
        with _threads(self._config.threads), torch.inference_mode():
            start = clock(self._device)
            first, cache = self._prefill(prompt, self._plans[variant].dtype)
            prefill_s = clock(self._device) - start
            if max_tokens == 1 or first in self._config.end_ids:
                return PeerOutput([first], prefill_s, 0.0, 1)

            model = self._models[self._plans[variant].dtype]
            with ExitStack() as hooks:
                passes = hooks.enter_context(timed_passes(model, self._device))
                draft_passes: list[float] = []
                if variant != PLAIN:
                    hooks.enter_context(model.register_forward_pre_hook(skip_cached_rows, with_kwargs=True))
                if variant == ASSISTED and self._assistant is not None:
                    draft_passes = hooks.enter_context(timed_passes(self._assistant, self._device))
                tokens = torch.tensor([[*prompt, first]], device=self._device)
                options = self._options(variant) | {"cache": cache, "max_new_tokens": max_tokens - 1}
                start = clock(self._device)
                output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
                generate_s = clock(self._device) - start

        draft_prefill_s = draft_passes[0] if draft_passes else 0.0
        token_ids = output[0, len(prompt) :].tolist()
        return PeerOutput(token_ids, prefill_s + draft_prefill_s, generate_s - draft_prefill_s, 1 + len(passes))

    def close(self) -> None:
        self._models.clear()
        self._assistant = None

    def _prefill(self, prompt: list[int], cache_dtype: torch.dtype) -> tuple[int, Cache]:
        tokens = torch.tensor([prompt], device=self._device)
        output = self._models[self._prefill_dtype](tokens, use_cache=True, logits_to_keep=1)
        cast_cache(output.cache, cache_dtype)
        return int(output.logits[0, -1].argmax()), output.cache

    def _options(self, variant: str) -> dict[str, Any]:
        if variant == LOOKUP:
            return {"prompt_lookup_num_tokens": self._plans[LOOKUP].draft_length}
        return {"assistant_model": self._assistant} if variant == ASSISTED else {}

    def _load_by_probe(self, dtypes: list[torch.dtype]) -> None:
        models = {dtype: self._load(self._config.model, dtype) for dtype in dtypes}
        draft_models = {dtype: self._load(self._config.draft, dtype) for dtype in dtypes} if self._config.draft else {}
        with torch.inference_mode():
            self._prefill_dtype = fastest_prefill_dtype(dtypes, models[dtypes[0]].config.hidden_size)
            costs = pass_costs(models)
            self._plans = {PLAIN: plain_plan(costs), LOOKUP: drafting_plan(costs, LOOKUP_DRAFTING)}
            if draft_models:
                steps = {draft_model: pass_seconds(draft_model, 1) for draft_model in draft_models.values()}
                self._assistant = min(steps, key=steps.__getitem__)
                if self._assistant.dtype != self._prefill_dtype:
                    delegate_prefill(self._assistant, draft_models[self._prefill_dtype])
                drafting = DraftingEstimate(coverage=1.0, acceptance=ASSISTANT_ACCEPTANCE, step_s=min(steps.values()))
                self._plans[ASSISTED] = drafting_plan(costs, drafting)
        used = {self._prefill_dtype, *(plan.dtype for plan in self._plans.values())}
        self._models = {dtype: models[dtype] for dtype in used}

    def _load_for_accelerator(self, dtype: torch.dtype) -> None:
        self._prefill_dtype = dtype
        self._plans = {variant: GeneratePlan(dtype, ACCELERATOR_DRAFT_LENGTHS[variant]) for variant in self.variants}
        self._models = {dtype: self._load(self._config.model, dtype)}
        if self._config.draft:
            self._assistant = self._load(self._config.draft, dtype)

    def _load(self, folder: Path, dtype: torch.dtype) -> PreTrainedModel:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(self._device)
        # The checkpoint's own generation config may sample or penalise repeats, so all of it is replaced.
        end_ids = list(self._config.end_ids)
        model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=end_ids or None, pad_token_id=end_ids[0] if end_ids else None
        )
        return model

    def _describe(self, variant: str) -> str:
        plan = self._plans[variant]
        facts = [
            f"transformers {transformers.__version__}",
            f"torch {torch.__version__}",
            f"prefill in {self._prefill_dtype}",
            f"decode in {plan.dtype}",
        ]
        if plan.dtype != self._prefill_dtype:
            facts.append("the cache cast between them")
        if plan.draft_length:
            facts.append(f"drafts of up to {plan.draft_length}")
        if variant == ASSISTED and self._assistant is not None:
            facts.append(f"assistant steps in {self._assistant.dtype}")
        return ", ".join(facts)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Sets torch's thread count for a while. The count belongs to the process, and outrider's engine shares it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
