"""Prometheus metrics, counted from the pieces as they pass. They have vLLM's names where it has one."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from time import monotonic
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Output, RoundMetrics, SchedulerStats
from outrider.pipelines.registry.method import find_method
from outrider.platform.kv_cache.isolation import is_anonymous
from outrider.serve.backend import EngineBackend, OverloadedError, ServedModel, StreamUpdate

MAX_DRAFT_POSITIONS = 16  # of a draft, that have a series of their own

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]


class ServerMetrics:
    """Each of a request's prompts and samples counts as a request."""

    CONTENT_TYPE = CONTENT_TYPE_LATEST

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._family = cache(self._declare)  # the models share each metric, and differ in its label
        self._watched: list[_InstrumentedBackend] = []

    def instrument(self, served: ServedModel) -> ServedModel:
        """The same decoder, with whatever it streams counted."""
        searches = find_method(served.decoder.config.method).family == "guided"
        self._watched.append(
            watched := _InstrumentedBackend(served.backend, _ModelMetrics(served.name, self._family), searches)
        )
        return replace(served, backend=watched)

    async def render(self) -> bytes:
        loads = await asyncio.gather(*(watched.scheduler_stats() for watched in self._watched))
        for watched, engines in zip(self._watched, loads, strict=True):
            watched.series.show(engines)
        return generate_latest(self._registry)

    def _declare(self, kind: Any, name: str, meaning: str, *labels: str) -> Any:
        buckets = {"buckets": _SECONDS} if kind is Histogram else {}
        return kind(name, meaning, ["model_name", *labels], registry=self._registry, **buckets)


class _ModelMetrics:
    """One model's. All exist from the start, at zero, or `rate` would miss their first rise."""

    def __init__(self, model: str, family: Callable[..., Any]) -> None:
        def seconds(name: str, meaning: str) -> Histogram:
            return family(Histogram, f"{name}_seconds", meaning).labels(model)

        def counter(name: str, meaning: str, **labels: object) -> Counter:
            return family(Counter, name, meaning, *labels).labels(model, *labels.values())

        self.first_token = seconds("vllm:time_to_first_token", "From a request's submission to its first token.")
        self.queued = seconds("vllm:request_queue_time", "From a request's submission to its place in the batch.")
        self.whole = seconds("vllm:e2e_request_latency", "From a request's submission to its last token.")
        self.per_token = seconds("vllm:request_time_per_output_token", "A reply's mean, after its first token.")
        self.gaps = seconds("vllm:inter_token_latency", "Between a reply's rounds, each of one or more tokens.")
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens that were read, from the cache or not.")
        self.tokens = counter("vllm:generation_tokens", "Tokens that were generated.")
        self.queries = counter("vllm:prefix_cache_queries", "Prompt tokens of tenants' finished requests.")
        self.hits = counter("vllm:prefix_cache_hits", "Those of them that were in the prefix cache.")
        self.preemptions = counter("vllm:num_preemptions", "Times that finished requests gave way to older ones.")
        self.drafts = counter("vllm:spec_decode_num_drafts", "Rounds that checked a draft.")
        self.drafted = counter("vllm:spec_decode_num_draft_tokens", "Draft tokens that were checked.")
        self.accepted = counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        self.accepted_at = [
            counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by place in a draft.", position=at)
            for at in range(MAX_DRAFT_POSITIONS)
        ]
        self.finished = {
            reason: counter("vllm:request_success", "Requests that finished.", finished_reason=reason)
            for reason in ("stop", "length")
        }
        self.shed = counter("outrider:requests_shed", "Requests that were refused because the queue was full.")
        self.failed = counter("outrider:requests_failed", "Requests that failed, or had no engine.")
        self.cancelled = counter("outrider:requests_cancelled", "Requests whose callers left.")
        self._replicas = family(Gauge, "outrider:live_replicas", "Engines that are working.").labels(model)
        self._by_engine = [
            family(Gauge, "vllm:num_requests_running", "Requests in the batch.", "engine"),
            family(Gauge, "vllm:num_requests_waiting", "Requests in the queue.", "engine"),
            family(Gauge, "vllm:kv_cache_usage_perc", "The share of the cache in use, from 0 to 1.", "engine"),
        ]
        self._model, self._engines = model, set[str]()

    def count_draft(self, beat: RoundMetrics) -> None:
        if beat.drafted or beat.accepted:
            self.drafts.inc()
            self.drafted.inc(beat.drafted)
            self.accepted.inc(beat.accepted)
            for counter in self.accepted_at[: beat.accepted]:
                counter.inc()

    def count_reply(self, output: Output, first_token_s: float, salt: str | None) -> None:
        """Times after the first token are the engine's, so a client that reads slowly does not stretch them."""
        stats = output.stats
        self.finished[output.finish_reason].inc()
        self.queued.observe(max(0.0, first_token_s - stats.prefill_s))
        self.whole.observe(first_token_s + stats.decode_s)
        if len(output.token_ids) > 1:
            self.per_token.observe(stats.decode_s / (len(output.token_ids) - 1))
        if not is_anonymous(salt):  # its hits may be on another caller's prompt, and anyone can read these counters
            self.queries.inc(output.prompt_tokens)
            self.hits.inc(stats.cached_tokens)
        self.preemptions.inc(stats.preemptions)

    def show(self, loads: dict[str, SchedulerStats]) -> None:
        for gone, gauge in product(self._engines - loads.keys(), self._by_engine):
            gauge.remove(self._model, gone)
        self._engines = set(loads)
        self._replicas.set(len(loads))
        for engine, load in loads.items():
            values = load.num_running, load.num_waiting, load.num_used_slots / max(1, load.num_kv_slots)
            for gauge, value in zip(self._by_engine, values, strict=True):
                gauge.labels(self._model, engine).set(value)


@dataclass(frozen=True)
class _InstrumentedBackend:
    """A backend that counts. An engine's clock may be another machine's, so only its durations are used."""

    backend: EngineBackend
    series: _ModelMetrics
    searches: bool  # if so, a beat has every candidate's drafts and none of the acceptances

    async def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        series, submitted = self.series, monotonic()
        unfinished, fate = sum(params.n for _, params in jobs), series.cancelled
        first_token_s: dict[int, float] = {}  # by request
        try:
            async with aclosing(self.backend.stream(jobs)) as updates:
                async for update in updates:
                    for job, piece in update:
                        if piece.request in first_token_s:
                            if piece.metrics:
                                series.gaps.observe(piece.metrics.end - piece.metrics.start)
                        elif piece.metrics or piece.output:
                            first_token_s[piece.request] = waited = monotonic() - submitted
                            series.first_token.observe(waited)
                            series.prompt_tokens.inc(len(jobs[job][0]))
                        if piece.metrics:
                            series.tokens.inc(piece.metrics.tokens)
                            if not self.searches:
                                series.count_draft(piece.metrics)
                        if piece.output:
                            series.count_reply(piece.output, first_token_s[piece.request], jobs[job][1].cache_salt)
                        elif piece.error:
                            series.failed.inc()
                        unfinished -= piece.is_last
                    yield update
        except Exception as error:  # which closing and cancelling are not
            fate = series.shed if isinstance(error, OverloadedError) else series.failed
            raise
        finally:
            fate.inc(unfinished)

    async def scheduler_stats(self) -> dict[str, SchedulerStats]:
        return await self.backend.scheduler_stats()
