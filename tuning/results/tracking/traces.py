"""Sample replies as MLflow traces: the prefill, then a draft and a verify span for each round."""

import base64
import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from outrider.tuning.bench.comparison import TARGET, SampleOutput, SampleRound
from outrider.tuning.results.tracking.store import MlflowStore

_MAX_ROUNDS, _PREVIEW_CHARACTERS = 500, 200


class _Span(NamedTuple):
    name: str
    kind: str  # MLflow's span type, which chooses the icon
    start_s: float
    end_s: float
    inputs: dict[str, Any]
    outputs: dict[str, Any]


def log_traces(store: MlflowStore, run: str, samples: Sequence[SampleOutput]) -> None:
    """Replaces the run's traces with these samples. A trace's id is a hash of its contents, so none is logged twice."""
    from mlflow.entities import Span
    from mlflow.tracing.client import TracingClient  # MlflowClient sends its traces to the process's own address

    client = TracingClient(store.address)
    wanted = {_trace_id(run, sample): sample for sample in samples if sample.rounds}
    found = client.search_traces(locations=[store.experiment], run_id=run, include_spans=False, max_results=500)
    present = {trace.info.trace_id for trace in found}
    if stale := sorted(present - wanted.keys()):
        client.delete_traces(store.experiment, trace_ids=stale)
    for id, sample in wanted.items():
        if id not in present:
            spans = [_root_span(sample), *_round_spans(sample.rounds[:_MAX_ROUNDS])]
            began = time.time() - sample.rounds[-1].end_s
            span_dicts = (_span_dict(id, began, number, span) for number, span in enumerate(spans, 1))
            client.log_spans(store.experiment, list(map(Span.from_dict, span_dicts)))
            client.start_trace(_trace_info(store, run, id, began, sample))  # last, since it ties the trace to the run


def _trace_id(run: str, sample: SampleOutput) -> str:
    times = [(float(each.end_s), each.tokens) for each in sample.rounds]
    return "tr-" + hashlib.sha256(json.dumps([run, sample.method, sample.prompt, times]).encode()).hexdigest()[:32]


def _root_span(sample: SampleOutput) -> _Span:
    tokens = [token for each in sample.rounds for token in each.tokens]
    inputs = {"prompt": sample.prompt} if sample.prompt else {"method": sample.method}
    outputs = _committed(tokens) | {"rounds": len(sample.rounds)}
    return _Span(sample.method, "CHAIN", 0, sample.rounds[-1].end_s, inputs, outputs)


def _round_spans(rounds: Sequence[SampleRound]) -> Iterator[_Span]:
    yield _Span("prefill", "EMBEDDING", rounds[0].start_s, rounds[0].end_s, {}, _committed(rounds[0].tokens))
    for number, each in enumerate(rounds[1:], 1):
        drafted_at = min(each.start_s + each.draft_s, each.end_s)
        if each.drafted or each.draft_s:
            yield _Span("draft", "TOOL", each.start_s, drafted_at, {"round": number}, {"drafted": each.drafted})
        inputs = {"round": number, "drafted": each.drafted}
        yield _Span("verify", "LLM", drafted_at, each.end_s, inputs, _committed(each.tokens))


def _committed(tokens: Sequence[tuple[str, str]]) -> dict[str, Any]:
    text, sources = "".join(text for text, _ in tokens), Counter(source for _, source in tokens)
    counts = {"tokens": len(tokens), "accepted": len(tokens) - sources[TARGET], "supplied_by": dict(sources)}
    return ({"text": text} if text else {}) | counts


def _span_dict(trace: str, began: float, number: int, span: _Span) -> dict[str, Any]:
    """A span in the form of MLflow's `Span.to_dict`. The first span is the parent of the others."""
    attributes = {
        "traceRequestId": trace,
        "spanType": span.kind,
        "spanInputs": span.inputs,
        "spanOutputs": span.outputs,
    }
    return {
        "name": span.name,
        "trace_id": base64.b64encode(bytes.fromhex(trace.removeprefix("tr-"))).decode(),
        "span_id": base64.b64encode(number.to_bytes(8)).decode(),
        "parent_span_id": base64.b64encode((1).to_bytes(8)).decode() if number > 1 else None,
        "start_time_unix_nano": int(began * 1e9) + int(span.start_s * 1e9),
        "end_time_unix_nano": int(began * 1e9) + int(span.end_s * 1e9),
        "status": {"code": "STATUS_CODE_OK"},
        "attributes": {f"mlflow.{name}": json.dumps(value) for name, value in attributes.items()},
    }


def _trace_info(store: MlflowStore, run: str, id: str, began: float, sample: SampleOutput) -> Any:
    from mlflow.entities import TraceInfo, TraceLocation, TraceState

    outputs = _root_span(sample).outputs
    response = outputs.get("text", f"{outputs['tokens']} tokens in {outputs['rounds']} rounds")
    return TraceInfo(
        trace_id=id,
        trace_location=TraceLocation.from_experiment_id(store.experiment),
        request_time=int(began * 1000),
        state=TraceState.OK,
        request_preview=sample.prompt[:_PREVIEW_CHARACTERS] or f"{sample.method} (text left out)",
        response_preview=response[:_PREVIEW_CHARACTERS],
        execution_duration=int(sample.rounds[-1].end_s * 1000),
        trace_metadata={"mlflow.sourceRun": run, "mlflow.trace_schema.version": "3"},
        tags={"mlflow.traceName": sample.method, "method": sample.method},
    )
