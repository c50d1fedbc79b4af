"""Contenders side by side on the same prompts, and which of them wins.

What a comparison lets one claim: the best that outrider can run, and what cannot be told from the winner.

The replies behind a comparison's figures: a few round by round, and a flat row for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from outrider.pipelines.engine.outputs import RoundMetrics
from outrider.pipelines.engine.timeline import TimelineEvent
from outrider.platform.core.errors import OutriderError
from outrider.platform.prompts import Prompt
from outrider.platform.text.detokenizer import IncrementalDetokenizer
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.bench.measure import RepeatedOutputs, TimedOutput
from outrider.tuning.bench.quality import prompt_text
from outrider.tuning.bench.summary import SummaryRow, signed_value
from outrider.tuning.method_config import BASELINE

TARGET = "target"  # the source of a token that was not drafted


class SampleRound(NamedTuple):
    """One commit of a sample reply. Times are seconds since the request arrived. The first round is the prefill."""

    start_s: float
    end_s: float
    draft_s: float  # of it, spent waiting for the drafter
    drafted: int
    tokens: list[tuple[str, str]]  # the text of each, and who supplied it


@dataclass(frozen=True)
class SampleOutput:
    method: str  # the name of its row
    prompt: str
    rounds: list[SampleRound]


@dataclass(frozen=True)
class Comparison:
    rows: list[SummaryRow]  # plain's comes first
    conditions: dict[str, Any]
    faults: dict[str, str]  # the contenders that cannot be recommended, and why
    timelines: dict[str, dict[str, list[TimelineEvent]]] = field(
        default_factory=dict
    )  # of each method's last run, by host
    lossy: frozenset[str] = frozenset()
    objective: str = "tokens_per_s"  # the name of one of `SummaryRow.figures`
    tie_breakers: list[str] = field(default_factory=list)  # further figures
    samples: list[SampleOutput] = field(default_factory=list)  # a few for each of our own methods
    requests: list[dict[str, Any]] = field(default_factory=list)  # a flat row for each method, repeat and prompt

    @property
    def winner(self) -> SummaryRow:
        """Plain, if every contender has a fault."""
        sound = [row for row in self.rows if row.method not in self.faults]
        # The speed-up leaves out the prompts on which either side failed.
        names = ["speedup" if name == "tokens_per_s" else name for name in (self.objective, *self.tie_breakers)]
        return max(
            sound or self.rows[:1],
            key=lambda row: ([signed_value(row.metrics, n) for n in names], row.method == BASELINE),
        )


def best_outrider_row(comparison: Comparison) -> SummaryRow:
    """The winner among the rows that are neither a peer's nor an endpoint's."""
    others = {*comparison.conditions.get("peers", ()), *comparison.conditions.get("endpoint", ())}
    return replace(comparison, rows=[row for row in comparison.rows if row.method not in others]).winner


def tied_with_winner(comparison: Comparison) -> list[SummaryRow]:
    """The sound rows whose interval meets the winner's. Only speed and score have intervals."""
    if not comparison.rows or not (own := _objective_interval(comparison.winner, comparison.objective)):
        return []
    rivals = (row for row in comparison.rows if row is not comparison.winner and row.method not in comparison.faults)
    return [row for row in rivals if (span := _objective_interval(row, comparison.objective)) and span[1] >= own[0]]


def _objective_interval(row: SummaryRow, objective: str) -> tuple[float, float] | None:
    """Against plain on the same prompts where that is known, so plain's own is then a point."""
    if objective in ("tokens_per_s", "speedup") and row.speedup:
        return row.speedup_interval or (row.speedup, row.speedup)
    if objective == "score" and row.score_interval:
        return row.score_interval if row.loss_basis == "lm-eval" else row.gain_interval or (0, 0)
    return None


_SAMPLES_PER_METHOD = 2
_MAX_PROMPT_CHARACTERS = 2000  # characters, from its end


def sample_outputs(
    name: str, replies: RepeatedOutputs, prompts: Sequence[Prompt], tokenizer: Tokenizer, drafter: str
) -> list[SampleOutput]:
    pairs = [pair for pair in zip(prompts, replies[0], strict=True) if isinstance(pair[1], TimedOutput)]
    return [
        SampleOutput(
            name,
            prompt_text(prompt, tokenizer.decode)[-_MAX_PROMPT_CHARACTERS:],
            _sample_rounds(reply, tokenizer, drafter),
        )
        for prompt, reply in pairs[:_SAMPLES_PER_METHOD]
        if isinstance(reply, TimedOutput)
    ]


def request_rows(replies: Mapping[str, RepeatedOutputs], prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
    return [
        {"method": name, "repeat": repeat, "prompt": str(prompt.id), "category": prompt.category}
        | _request_columns(reply)
        for name, own in replies.items()
        for repeat, results in enumerate(own)
        for prompt, reply in zip(prompts, results, strict=True)
    ]


def _request_columns(reply: TimedOutput | OutriderError) -> dict[str, Any]:
    if isinstance(reply, OutriderError):
        return {"error": str(reply)}
    times = {"ttft_s": reply.chunk_times_s[0], "latency_s": reply.chunk_times_s[-1]} if reply.chunk_times_s else {}
    own = {name: getattr(reply, name) for name in ("seconds", "target_passes", "drafted", "accepted", "text")}
    return {"tokens": reply.tokens} | times | own | reply.cost


def _sample_rounds(reply: TimedOutput, tokenizer: Tokenizer, drafter: str) -> list[SampleRound]:
    stream, origin = IncrementalDetokenizer(tokenizer.decode, [], ()), reply.rounds[0].start
    texts = map(stream.push, reply.token_ids)

    def tokens(beat: RoundMetrics) -> list[tuple[str, str]]:
        sources = (
            TARGET if i >= beat.accepted else "copy" if i in beat.copied else drafter for i in range(beat.tokens)
        )
        return [(text, source) for source, text in zip(sources, texts, strict=False)]

    return [SampleRound(b.start - origin, b.end - origin, b.draft_s, b.drafted, tokens(b)) for b in reply.rounds]
