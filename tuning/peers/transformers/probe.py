"""Which dtype and draft length serve transformers best on this CPU.

No one answer holds: without bf16 instructions, bf16 is the faster for one row, which waits on memory, and
many times the slower for a prompt, which waits on arithmetic.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

DRAFT_LENGTHS = (1, 3, 7)
PROMPT_ROWS = 128
LONG_ENOUGH_S = 0.25  # a longer call drowns its own set-up cost, so it is timed only once


@dataclass(frozen=True)
class Plan:
    dtype: torch.dtype
    draft_length: int = 0


@dataclass(frozen=True)
class Drafting:
    """What to expect of a source of drafts."""

    coverage: float  # the share of passes that get a draft
    acceptance: float  # the chance that a token is right, given that those before it are
    step_s: float = 0.0


def prefill_dtype(dtypes: Iterable[torch.dtype], hidden_size: int) -> torch.dtype:
    """Judged on one product of a layer's size, since a whole prompt in the wrong dtype takes a minute."""

    def cost(dtype: torch.dtype) -> float:
        rows = torch.ones(PROMPT_ROWS, hidden_size, dtype=dtype)
        weight = torch.ones(4 * hidden_size, hidden_size, dtype=dtype)
        return _seconds(lambda: torch.nn.functional.linear(rows, weight))

    return min(dtypes, key=cost)


def pass_seconds(model: PreTrainedModel, rows: int) -> float:
    tokens = torch.zeros(1, rows, dtype=torch.long)
    return _seconds(lambda: model(tokens))


def pass_costs(models: Mapping[torch.dtype, PreTrainedModel]) -> dict[Plan, float]:
    """Seconds for one pass of the target under each plan, those without a draft included."""
    costs = {}
    for dtype, model in models.items():
        pass_seconds(model, 1)  # brings the weights into memory
        for length in (0, *DRAFT_LENGTHS):
            costs[Plan(dtype, length)] = pass_seconds(model, length + 1)
    return costs


def plain_plan(costs: Mapping[Plan, float]) -> Plan:
    return min((plan for plan in costs if not plan.draft_length), key=costs.__getitem__)


def drafting_plan(costs: Mapping[Plan, float], drafting: Drafting) -> Plan:
    def seconds_per_token(plan: Plan) -> float:
        accepted = sum(drafting.acceptance**depth for depth in range(1, plan.draft_length + 1))
        drafted_s = costs[plan] + plan.draft_length * drafting.step_s
        round_s = drafting.coverage * drafted_s + (1 - drafting.coverage) * costs[Plan(plan.dtype)]
        return round_s / (1 + drafting.coverage * accepted)

    return min((plan for plan in costs if plan.draft_length), key=seconds_per_token)


def _seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < LONG_ENOUGH_S:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
