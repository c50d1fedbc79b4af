"""What `generate` does not offer, added around a model's forward pass.

Which dtype and draft length serve transformers best on this CPU.

No one answer holds: without bf16 instructions, bf16 is the faster for one row, which waits on memory, and
many times the slower for a prompt, which waits on arithmetic.

A request in two parts, each in its faster dtype: one plain pass for the first token, then `generate`.

transformers' own `generate`: plain, with an assistant, and with prompt lookup.

On a CPU a short probe picks the dtypes and draft lengths. `OUTRIDER_TRANSFORMERS_DTYPE` (`float32` or
`bfloat16`) fixes the dtype, and so keeps only one copy of the weights in memory.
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
    """Yield a list that gains the seconds of each forward pass."""
    starts: list[float] = []
    seconds: list[float] = []
    with (
        model.register_forward_pre_hook(lambda *_: starts.append(clock(device))),
        model.register_forward_hook(lambda *_: seconds.append(clock(device) - starts.pop())),
    ):
        yield seconds


def skip_cached_rows(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A pre-hook. Assisted decoding feeds its whole input to the first pass, even over a filled cache."""
    if cached := kwargs["cache"].get_seq_length() - int(kwargs["position_ids"][0, 0]):
        kwargs = kwargs | {name: kwargs[name][:, cached:] for name in ("input_ids", "position_ids")}
    return args, kwargs


def cast_cache(cache: Cache, dtype: torch.dtype) -> None:
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)


def delegate_prefill(assistant: PreTrainedModel, twin: PreTrainedModel) -> None:
    """Have `twin`, the same weights in another dtype, read prompts: an assistant cannot be handed a cache."""
    own_forward = assistant.forward

    @functools.wraps(own_forward)  # `generate` reads the signature
    def forward(**inputs: Any) -> Any:
        if inputs["cache"].get_seq_length():
            return own_forward(**inputs)
        output = twin(**inputs)
        cast_cache(output.cache, assistant.dtype)
        return output

    assistant.forward = forward


DRAFT_LENGTHS = (1, 3, 7)
PROMPT_ROWS = 128
LONG_ENOUGH_S = 0.25  # a longer call drowns its own set-up cost, so it is timed only once


@dataclass(frozen=True)
class GeneratePlan:
    dtype: torch.dtype
    draft_length: int = 0


@dataclass(frozen=True)
class DraftingEstimate:
    """What to expect of a source of drafts."""

    coverage: float  # the share of passes that get a draft
    acceptance: float  # the chance that a token is right, given that those before it are
    step_s: float = 0.0


def fastest_prefill_dtype(dtypes: Iterable[torch.dtype], hidden_size: int) -> torch.dtype:
    """Judged on one product of a layer's size, since a whole prompt in the wrong dtype takes a minute."""

    def cost(dtype: torch.dtype) -> float:
        rows = torch.ones(PROMPT_ROWS, hidden_size, dtype=dtype)
        weight = torch.ones(4 * hidden_size, hidden_size, dtype=dtype)
        return _best_time(lambda: torch.nn.functional.linear(rows, weight))

    return min(dtypes, key=cost)


def pass_seconds(model: PreTrainedModel, rows: int) -> float:
    tokens = torch.zeros(1, rows, dtype=torch.long)
    return _best_time(lambda: model(tokens))


def pass_costs(models: Mapping[torch.dtype, PreTrainedModel]) -> dict[GeneratePlan, float]:
    """Seconds for one pass of the target under each plan, those without a draft included."""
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
    def __init__(self, setting: PeerConfig, dtype_names: Sequence[str]) -> None:
        self._config = setting
        self._device = torch.device(setting.device)
        self._assistant: PreTrainedModel | None = None
        self.variants = [PLAIN, LOOKUP, ASSISTED] if setting.draft else [PLAIN, LOOKUP]

        dtypes = [getattr(torch, name) for name in dtype_names]
        if self._device.type == "cpu":
            with _threads(setting.threads):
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
        drafters = {dtype: self._load(self._config.draft, dtype) for dtype in dtypes} if self._config.draft else {}
        with torch.inference_mode():
            self._prefill_dtype = fastest_prefill_dtype(dtypes, models[dtypes[0]].config.hidden_size)
            costs = pass_costs(models)
            self._plans = {PLAIN: plain_plan(costs), LOOKUP: drafting_plan(costs, LOOKUP_DRAFTING)}
            if drafters:
                steps = {drafter: pass_seconds(drafter, 1) for drafter in drafters.values()}
                self._assistant = min(steps, key=steps.__getitem__)
                if self._assistant.dtype != self._prefill_dtype:
                    delegate_prefill(self._assistant, drafters[self._prefill_dtype])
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
        # Replaced whole, since a checkpoint's own may sample or penalise repeats.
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
    """torch has one thread count for the process, which outrider's own engine shares."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
