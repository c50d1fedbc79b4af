"""A request in two parts, each in its faster dtype: one plain pass for the first token, then `generate`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, Cache, GenerationConfig, PreTrainedModel

from outrider.tuning.peers.base import Reply, Setting
from outrider.tuning.peers.transformers import probe
from outrider.tuning.peers.transformers.hooks import cast_cache, clock, delegate_prefill, skip_cached_rows, timed_passes
from outrider.tuning.peers.transformers.probe import Drafting, Plan

PLAIN, LOOKUP, ASSISTED = "transformers", "transformers-lookup", "transformers-assisted"

ACCELERATOR_DRAFT_LENGTHS = {PLAIN: 0, LOOKUP: 10, ASSISTED: 20}  # transformers' own suggestions

# Rough rates for chat prompts. They only rank draft lengths.
LOOKUP_DRAFTING = Drafting(coverage=0.5, acceptance=0.45)
ASSISTANT_ACCEPTANCE = 0.77


class Transformers:
    def __init__(self, setting: Setting, dtype_names: list[str]) -> None:
        self._setting = setting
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

    def decode(self, variant: str, prompt: list[int], max_tokens: int) -> Reply:
        with _threads(self._setting.threads), torch.inference_mode():
            start = clock(self._device)
            first, cache = self._prefill(prompt, self._plans[variant].dtype)
            prefill_s = clock(self._device) - start
            if max_tokens == 1 or first in self._setting.end_ids:
                return Reply([first], prefill_s, 0.0, 1)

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
        return Reply(token_ids, prefill_s + draft_prefill_s, generate_s - draft_prefill_s, 1 + len(passes))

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
        models = {dtype: self._load(self._setting.model, dtype) for dtype in dtypes}
        drafters = {dtype: self._load(self._setting.draft, dtype) for dtype in dtypes} if self._setting.draft else {}
        with torch.inference_mode():
            self._prefill_dtype = probe.prefill_dtype(dtypes, models[dtypes[0]].config.hidden_size)
            costs = probe.pass_costs(models)
            self._plans = {PLAIN: probe.plain_plan(costs), LOOKUP: probe.drafting_plan(costs, LOOKUP_DRAFTING)}
            if drafters:
                steps = {drafter: probe.pass_seconds(drafter, 1) for drafter in drafters.values()}
                self._assistant = min(steps, key=steps.__getitem__)
                if self._assistant.dtype != self._prefill_dtype:
                    delegate_prefill(self._assistant, drafters[self._prefill_dtype])
                drafting = Drafting(coverage=1.0, acceptance=ASSISTANT_ACCEPTANCE, step_s=min(steps.values()))
                self._plans[ASSISTED] = probe.drafting_plan(costs, drafting)
        used = {self._prefill_dtype, *(plan.dtype for plan in self._plans.values())}
        self._models = {dtype: models[dtype] for dtype in used}

    def _load_for_accelerator(self, dtype: torch.dtype) -> None:
        self._prefill_dtype = dtype
        self._plans = {variant: Plan(dtype, ACCELERATOR_DRAFT_LENGTHS[variant]) for variant in self.variants}
        self._models = {dtype: self._load(self._setting.model, dtype)}
        if self._setting.draft:
            self._assistant = self._load(self._setting.draft, dtype)

    def _load(self, folder: Path, dtype: torch.dtype) -> PreTrainedModel:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(self._device)
        # Replaced whole, since a checkpoint's own may sample or penalise repeats.
        end_ids = list(self._setting.end_ids)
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
