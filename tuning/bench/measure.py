"""Timed runs of decoders and their peers on the same prompts, taking turns so that drift falls on all alike.

One run of a decoder over a workload, timed by its engine's own clock.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from outrider.pipelines.decoder import BATCH_OUTPUT_INTERVAL_S, Decoder
from outrider.pipelines.engine.outputs import Output, RoundMetrics, Stats
from outrider.platform.core.errors import OutriderError, first_line
from outrider.tuning.bench.workload import Workload
from outrider.tuning.cost import COST_KEYS, Cost, request_cost
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.progress import ProgressCallback, no_progress

_WARM_UP_TOKENS = 8  # tokens of prompt, and of reply


@dataclass(frozen=True)
class TimedOutput:
    token_ids: list[int]
    timed_tokens: int  # those after the first; or all, under load or if it is timed whole
    seconds: float  # that those took. Under load, as `Load.charges` says
    prefill_tokens: int  # prompt tokens that were computed, not found in a cache
    prefill_s: float
    target_passes: int | None
    drafted: int | None = None
    accepted: int | None = None
    draft_s: float | None = None
    counters: dict[str, int] = field(default_factory=dict)  # the method's own
    devices: int = 1
    text: str | None = None  # a peer gives only ids
    chunk_times_s: Sequence[float] = ()  # when each piece came, since the request arrived
    rounds: Sequence[RoundMetrics] = ()
    time_split: dict[str, float] = field(default_factory=dict)
    memory_gb: float | None = None  # of its whole run
    reported_tokens: int | None = None  # by a server, whose ids are only our encoding of its text
    cost: Cost = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.reported_tokens or len(self.token_ids)


WorkloadRunner = Callable[[Workload], list[TimedOutput | OutriderError]]  # starts afresh every time that it is called
RepeatedOutputs = list[list[TimedOutput | OutriderError]]  # by repeat, then by prompt


def warm_up(contender: WorkloadRunner, work: Workload) -> None:
    prompt, params = work.jobs[0]
    params = replace(params, max_tokens=min(params.max_tokens, _WARM_UP_TOKENS))
    for ids in (prompt[-_WARM_UP_TOKENS:], prompt):  # the cut may leave no mask to fill
        if isinstance(contender(replace(work[:1], jobs=[(ids, params)]))[0], TimedOutput):
            return


def run_interleaved(
    contenders: Mapping[str, WorkloadRunner],
    work: Workload,
    repeats: int = 1,
    progress: ProgressCallback = no_progress,
    turn: int | None = None,
) -> dict[str, RepeatedOutputs]:
    """Each contender answers `turn` prompts at a go, all by default. The order is reversed after every turn."""
    turn = turn or len(work)
    turns = [(repeat, start) for repeat in range(repeats) for start in range(0, len(work), turn)]
    names, steps = list(contenders), len(turns) * len(contenders)
    for name in names:
        progress(f"warming up {name}", 0, steps)
        warm_up(contenders[name], work)
    replies: dict[str, RepeatedOutputs] = {name: [[] for _ in range(repeats)] for name in names}
    for index, (repeat, start) in enumerate(turns):
        for place, name in enumerate(names[::-1] if index % 2 else names):
            progress(name, index * len(names) + place, steps)
            replies[name][repeat] += contenders[name](work[start : start + turn])
    return replies


RunOutputs = list[TimedOutput | OutriderError]


def run_workload(
    decoder: Decoder,
    setup: MethodConfig,
    work: Workload,
    rungs: Sequence[int] = (),
    goes_on: Callable[[RunOutputs], bool] = lambda results: True,
) -> RunOutputs:
    """Once the first so many prompts of each rung are answered, `goes_on` may end the run with just those."""
    if setup.devices not in (None, decoder.config.devices):  # which means new actors
        decoder.start(**setup.overrides, max_batch=work.load.max_concurrency)
        warm_up(partial(run_workload, decoder, setup), work)
    decoder.start(**setup.overrides, max_batch=work.load.max_concurrency)
    beats: list[list[RoundMetrics]] = [[] for _ in work.jobs]
    ended: dict[int, Output | OutriderError] = {}
    ahead, answered = list(rungs), 0

    def results(count: int) -> RunOutputs:
        return _timed_outputs(decoder, work, [ended[index] for index in range(count)], beats[:count])

    with closing(decoder.stream(work.jobs, BATCH_OUTPUT_INTERVAL_S, work.load.arrival_times(work.prompts))) as pieces:
        for index, piece in pieces:
            beats[index] += filter(None, [piece.metrics])
            if result := piece.output or piece.error:
                ended[index] = result
            while answered in ended:
                answered += 1
            while ahead and answered >= ahead[0]:
                if not goes_on(so_far := results(ahead.pop(0))):
                    return so_far
    return results(len(work))


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, OutriderError) else f"{type(error).__name__}: {first_line(error)}"


def without_copied_tokens(output: Output, prompt: list[int], decoder: Decoder) -> Output:
    """Without the ids that an infilling model only copied, which would flatter both its speed and its agreement."""
    if not (decoder.checkpoint.denoiser_spec and decoder.checkpoint.denoiser_spec.infills):
        return output
    return replace(output, token_ids=[new for new, old in zip(output.token_ids, prompt, strict=False) if new != old])


def timed_tokens_and_seconds(output: Output, decoder: Decoder, whole: bool = False) -> tuple[int, float]:
    """A lone reply's tokens and seconds. A denoiser's or a search's first piece may be all of it, so it is `whole`."""
    stats, count = output.stats, len(output.token_ids)
    if whole or decoder.checkpoint.denoiser_spec or _is_guided(decoder):
        return count, stats.prefill_s + stats.decode_s
    return count - 1, stats.decode_s


def device_bytes(decoder: Decoder) -> list[tuple[int, int]]:
    """For each device: its weights, and a token's cache."""
    weights, slots = Counter[str](), Counter[str]()
    for host, loaded in decoder.model_info.items():
        weights[decoder.placement_plan[host].device] += loaded.weight_bytes
        slots[decoder.placement_plan[host].device] += loaded.slot_bytes
    return [(weights[device], slots[device]) for device in weights]


def _timed_outputs(
    decoder: Decoder, work: Workload, ended: list[Output | OutriderError], beats: list[list[RoundMetrics]]
) -> RunOutputs:
    in_flight = work.load.max_concurrency
    outputs = {
        i: without_copied_tokens(own, work.jobs[i][0], decoder)
        for i, own in enumerate(ended)
        if isinstance(own, Output)
    }
    if not work.load.is_open_loop:  # all were submitted at once, and a client would have sent each as another ended
        ends = sorted(beats[index][-1].end for index in outputs)
        for index, end in zip(list(outputs)[in_flight:], ends, strict=False):
            beats[index][0] = beats[index][0]._replace(start=min(end, beats[index][0].end))
    stays = {i: (beats[i][0].start, beats[i][-1].end, len(own.token_ids)) for i, own in outputs.items()}
    charged = (
        {} if work.load.is_serial else dict(zip(stays, work.load.attributed_seconds(list(stays.values())), strict=True))
    )
    slots = sum(sorted(_peak_kv_slots(decoder, own, beats[index]) for index, own in outputs.items())[-in_flight:])
    memory_gb = max(weights + slots * slot for weights, slot in device_bytes(decoder)) / 1e9

    def reply(index: int) -> TimedOutput:
        """In a batch, prefill and decoding share passes, so under load a reply is charged seconds for both."""
        output, seconds = outputs[index], charged.get(index)
        timing = (
            (len(output.token_ids), seconds)
            if seconds
            else timed_tokens_and_seconds(output, decoder, work.include_prefill)
        )
        return _timed_output(decoder, output, beats[index], *timing, memory_gb)

    return [own if isinstance(own, OutriderError) else reply(index) for index, own in enumerate(ended)]


def _is_guided(decoder: Decoder) -> bool:
    return MethodConfig(decoder.config.method).is_guided


def _peak_kv_slots(decoder: Decoder, output: Output, beats: list[RoundMetrics]) -> int:
    """At the widest. A search's are at most its prompt's, and those of all that it wrote."""
    if _is_guided(decoder):
        return output.prompt_tokens + len(output.token_ids) + output.stats["discarded_tokens"]
    return max(beat.peak_slots for beat in beats)


def _timed_output(
    decoder: Decoder, output: Output, beats: list[RoundMetrics], tokens: int, seconds: float, memory_gb: float
) -> TimedOutput:
    stats, count, arrived = output.stats, len(output.token_ids), beats[0].start
    prefill_apart = tokens < count
    return TimedOutput(
        token_ids=output.token_ids,
        timed_tokens=tokens,
        seconds=seconds,
        prefill_tokens=output.prompt_tokens - stats.cached_tokens if prefill_apart else 0,
        prefill_s=stats.prefill_s if prefill_apart else 0,
        target_passes=stats.target_passes,
        drafted=stats.drafted,
        accepted=stats.accepted,
        draft_s=stats.draft_s if prefill_apart else None,
        counters={name: count for name, count in stats.own_counters.items() if name not in COST_KEYS},
        devices=decoder.num_devices,
        text=output.text,
        chunk_times_s=[beat.end - arrived for beat in beats],
        rounds=beats,
        time_split={"queue": max(0, beats[0].end - arrived - stats.prefill_s)} | _phase_seconds(decoder, stats),
        memory_gb=memory_gb or None,
        cost=request_cost(stats, decoder.model_info),
    )


def _phase_seconds(decoder: Decoder, stats: Stats) -> dict[str, float]:
    if _is_guided(decoder):  # whose candidates are in different phases at once
        return {"search": stats.prefill_s + stats.decode_s}
    other = max(0, stats.decode_s - stats.draft_s - stats.verify_s)
    return {"prefill": stats.prefill_s, "draft": stats.draft_s, "verify": stats.verify_s, "other": other}
