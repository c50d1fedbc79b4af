"""The Prometheus metrics, over scripted backends and a real engine."""

import asyncio
import json
import re
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.outputs import AdaptationStats, Output, Piece, RoundMetrics, SchedulerStats, Stats
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import OutriderError
from outrider.platform.sampling.params import SamplingParams
from outrider.serve.async_engine import AsyncEngine
from outrider.serve.backend import OverloadedError, ServedModel, UnavailableError
from outrider.serve.metrics import MAX_DRAFT_POSITIONS, ServerMetrics
from tests.support.paths import ROOT

NAME = 'a "model"\nwith\\ odd {text}'
JOBS = [([1, 2, 3], SamplingParams(n=2))]
UNLOADED = SimpleNamespace(config=DecoderConfig("a/b"))
OUTCOMES = ("shed", "failed", "cancelled")


class Scripted:
    """A backend that yields each of its steps, or raises it."""

    def __init__(self, *steps):
        self.steps, self.engines, self.closed = steps, {"one": SchedulerStats(0, 0, 0, 8)}, False

    async def stream(self, jobs):
        try:
            for step in self.steps:
                if isinstance(step, BaseException):
                    raise step
                yield [(0, piece) for piece in step]
        finally:
            self.closed = True

    async def scheduler_stats(self):
        return self.engines


def instrumented(backend):
    metrics = ServerMetrics()
    return metrics, metrics.instrument(ServedModel(NAME, UNLOADED, backend)).backend


async def drain(backend, jobs=JOBS):
    return [piece async for update in backend.stream(jobs) for _, piece in update]


def scrape(metrics, model=NAME):
    """Each sample's value, by its name, or by its name and the value of its other label."""
    found = {}
    for family in text_string_to_metric_families(asyncio.run(metrics.render()).decode()):
        for sample in family.samples:
            if sample.labels.pop("model_name") == model:
                found[(sample.name, *sample.labels.values()) if sample.labels else sample.name] = sample.value
    return found


def outcomes(metrics):
    seen = scrape(metrics)
    return {outcome: count for outcome in OUTCOMES if (count := seen[f"outrider:requests_{outcome}_total"])}


def round_(start, end, tokens, drafted=0, accepted=0, output=None):
    metrics = RoundMetrics(start, end, tokens, drafted, accepted, (), 0, 0)
    return Piece(0, token_ids=[1] * tokens, metrics=metrics, output=output)


def test_counters_agree_with_the_replies_of_a_real_engine(tiny):
    config = DecoderConfig(tiny(), "speculative", draft=tiny(blur=0.03), options={"draft_length": 3}, threads=1)
    metrics, backend = instrumented(engine := AsyncEngine(Decoder(config), max_queue=4))
    jobs = [(list(range(40)), SamplingParams(max_tokens=24, n=2, temperature=0, ignore_eos=True))]
    try:
        pieces = [*asyncio.run(drain(backend, jobs)), *asyncio.run(drain(backend, jobs))]
        seen = scrape(metrics)
    finally:
        engine.close()

    stats = [piece.output.stats for piece in pieces if piece.output]
    for name, stat in {
        "spec_decode_num_draft_tokens": "drafted",
        "spec_decode_num_accepted_tokens": "accepted",
        "prefix_cache_hits": "cached_tokens",
    }.items():
        assert seen[f"vllm:{name}_total"] == sum(each[stat] for each in stats) > 0
    assert (seen["vllm:generation_tokens_total"], seen["vllm:prompt_tokens_total"]) == (4 * 24, 4 * 40)
    assert seen["vllm:request_success_total", "length"] == seen["vllm:time_to_first_token_seconds_count"] == 4
    assert seen["vllm:inter_token_latency_seconds_count"] == sum(each.target_passes - 1 for each in stats)
    reached = [seen["vllm:spec_decode_num_accepted_tokens_per_pos_total", str(at)] for at in range(4)]
    assert seen["vllm:spec_decode_num_drafts_total"] > reached[0] > reached[2] > reached[3] == 0
    assert sum(reached) == seen["vllm:spec_decode_num_accepted_tokens_total"]
    assert seen["outrider:live_replicas"] == 1 and not outcomes(metrics)


def test_times_do_not_depend_on_where_the_engines_clock_starts(monkeypatch):
    monkeypatch.setattr("outrider.serve.metrics.monotonic", iter([10.0, 12.0]).__next__)
    output = Output("", [1] * 102, "stop", Stats(prefill_s=0.5, decode_s=4.04, preemptions=2), 3, 0, 0, None)
    rounds = [round_(9e6, 9e6 + 1, 1), round_(9e6 + 1, 9e6 + 2, 1, 4), round_(9e6 + 2, 9e6 + 5, 100, 99, 99, output)]
    metrics, backend = instrumented(Scripted([], [Piece(0, canvas=[-1])], rounds))
    asyncio.run(drain(backend, [([1, 2, 3], SamplingParams())]))

    seen = scrape(metrics)
    sums = {"time_to_first_token": 2, "request_queue_time": 1.5, "e2e_request_latency": 6.04}
    sums |= {"request_time_per_output_token": 0.04, "inter_token_latency": 4}
    assert {name: seen[f"vllm:{name}_seconds_sum"] for name in sums} == pytest.approx(sums)
    assert (seen["vllm:spec_decode_num_drafts_total"], seen["vllm:num_preemptions_total"]) == (2, 2)
    assert [value for key, value in seen.items() if key[0].endswith("per_pos_total")] == [1] * MAX_DRAFT_POSITIONS


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([OverloadedError("full")], {"shed": 2}),
        ([[], [round_(0, 1, 1)], UnavailableError("gone")], {"failed": 2}),
        ([[], [Piece(0, error=OutriderError("alone"))], asyncio.CancelledError()], {"failed": 1, "cancelled": 1}),
    ],
)
def test_every_sample_has_one_outcome(steps, expected):
    metrics, backend = instrumented(Scripted(*steps))
    with pytest.raises(type(steps[-1])):
        asyncio.run(drain(backend))
    assert outcomes(metrics) == expected


def test_closing_closes_the_inner_stream_at_once():
    metrics, backend = instrumented(inner := Scripted([], [round_(0, 1, 3)], [round_(1, 2, 1)]))

    async def leave():
        async with aclosing(backend.stream(JOBS)) as updates:
            await anext(updates), await anext(updates)
        return inner.closed

    assert asyncio.run(leave())
    assert outcomes(metrics) == {"cancelled": 2} and scrape(metrics)["vllm:generation_tokens_total"] == 3


def test_gauges_follow_each_models_engines():
    metrics, _ = instrumented(inner := Scripted())
    metrics.instrument(ServedModel("other", UNLOADED, Scripted()))
    assert scrape(metrics)["vllm:num_requests_running", "one"] == 0
    inner.engines = {"two": SchedulerStats(3, 5, 0.25, 8), "three": SchedulerStats(0, 0, 0, 8)}

    seen = scrape(metrics)
    names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    assert [seen[f"vllm:{name}", "two"] for name in names] == [3, 5, 0.25] and seen["outrider:live_replicas"] == 2
    assert ("vllm:num_requests_running", "one") in scrape(metrics, "other").keys() - seen.keys()


def test_the_dashboard_and_the_manual_name_exactly_the_metrics_that_exist():
    def named(text):
        return set(re.findall(r"(?:vllm|outrider):\w+", text))

    metrics, _ = instrumented(inner := Scripted())
    inner.engines = {"one": SchedulerStats(0, 0, 0, 8, AdaptationStats(*[0] * len(AdaptationStats._fields)))}
    series = {key if isinstance(key, str) else key[0] for key in scrape(metrics)}
    series = {name for name in series if not name.endswith(("_created", "_sum", "_count"))}
    panels = json.loads((ROOT / "dashboards/grafana.json").read_text())["panels"]
    assert named(" ".join(target["expr"] for panel in panels for target in panel.get("targets", []))) == series
    manual = "".join((ROOT / f"docs/guides/{page}.md").read_text() for page in ("monitoring", "adapt"))
    assert named(manual) == {name.removesuffix("_bucket") for name in series}
