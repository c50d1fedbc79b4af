"""Compares methods, and other engines, with plain decoding."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.timeline import TimelineEvent
from outrider.pipelines.workers.spec import ModelInfo
from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench import measure
from outrider.tuning.bench.comparison import Comparison, request_rows, sample_outputs
from outrider.tuning.bench.conditions import describe_conditions
from outrider.tuning.bench.measure import RepeatedOutputs, WorkloadRunner, run_interleaved
from outrider.tuning.bench.peers import check_peer
from outrider.tuning.bench.peers.runners import peer_runners, restore_markers, run_endpoint
from outrider.tuning.bench.quality import MAX_SCORE_LOSS, QualityEvaluator
from outrider.tuning.bench.summary import SummaryRow, summarize
from outrider.tuning.bench.workload import Workload
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.method_config import BASELINE, MethodConfig, check_method_configs
from outrider.tuning.progress import ProgressCallback, no_progress

if TYPE_CHECKING:
    from outrider.tuning.bench.peers.endpoint import EndpointClient


FORMAT_VERSION = 1
ENDPOINT_ROW = "endpoint"  # the name of its row


def run_bench(
    decoder: Decoder,
    setups: Mapping[str, MethodConfig],
    work: Workload,
    *,
    repeats: int = 1,
    peers: Sequence[str] = (),
    endpoint: "EndpointClient | None" = None,
    scoring: AnswerScorer | None = None,
    max_score_loss: float = MAX_SCORE_LOSS,
    progress: ProgressCallback = no_progress,
    decoder_for: Callable[[MethodConfig], Decoder] | None = None,
    forgiving: bool = False,
) -> Comparison:
    """`decoder_for` may give each setup another decoder of the same models, as a replay does.

    If it is `forgiving`, a method that cannot run at all is only a row of failures.
    """
    if decoder.checkpoint.denoiser_spec:
        setups = {name: setup for name, setup in setups.items() if setup.method != "auto"}  # which is plain again
    scoring = scoring or AnswerScorer()
    judge = QualityEvaluator(work.prompts, scoring, decoder.tokenizer.decode)
    _check_peers(peers, decoder, work)
    check_method_configs(decoder, setups.values())
    guided = [name for name, setup in setups.items() if setup.is_guided]
    work = replace(work, include_prefill=work.include_prefill or bool(guided))
    hosts, timelines = dict[str, dict[str, ModelInfo]](), dict[str, dict[str, list[TimelineEvent]]]()

    def run(name: str, work: Workload) -> measure.RunOutputs:
        own = decoder_for(setups[name]) if decoder_for else decoder
        try:
            replies = measure.run_workload(own, setups[name], work)
        except Exception as error:
            if not forgiving:
                raise
            replies = [OutriderError(measure.describe_error(error))] * len(work)
        hosts[name], timelines[name] = own.model_info, own.timeline() if own.overrides.traced else {}
        return replies

    contenders: dict[str, WorkloadRunner] = {name: partial(run, name) for name in setups}
    if endpoint:
        contenders[ENDPOINT_ROW] = partial(run_endpoint, endpoint, decoder.tokenizer)
    with peer_runners(decoder, peers, work.jobs) as (others, notes):
        replies = run_interleaved(contenders | others, work, repeats, progress)
    _check_any_succeeded({BASELINE: replies[BASELINE]} if forgiving else replies)
    if endpoint:
        replies[ENDPOINT_ROW] = restore_markers(replies[ENDPOINT_ROW], replies[BASELINE], decoder, work)

    models = {"target": hosts[BASELINE]["target"]}
    for role, host in (("draft", "writer"), ("draft", "draft"), ("reward", "reward 1")):
        if model := next((own[host] for own in hosts.values() if host in own), None):
            models[role] = model
    record = describe_conditions(models, work) | {
        "repeats": repeats,
        "devices": decoder.config.devices,
        "hosts": {name: {host: each.description for host, each in own.items()} for name, own in hosts.items()},
        "stand_ins": bool(decoder.overrides.loaders or decoder_for),
        "options": {name: setup.options for name, setup in setups.items()},
        "peers": notes,
        "endpoint": {ENDPOINT_ROW: endpoint.url} if endpoint else {},
        "denoiser": bool(decoder.checkpoint.denoiser_spec),
        "guided": guided,
        "timed_whole": work.include_prefill,
        "scorers": dict(Counter(filter(None, map(scoring.scorer_for, work.prompts)))),  # how many prompts each has
        "max_score_loss": max_score_loss,
    }
    # In a batch the categories share their passes, so only a lone request has a speed of its own.
    rows = summarize(replies, [prompt.category for prompt in work.prompts] if work.load.is_serial else (), judge)
    faults = {
        row.method: exclusion_reason(row, setups.get(row.method), models["target"], max_score_loss) for row in rows
    }
    drafters = {name: "draft model" if "draft" in hosts[name] else own.method for name, own in setups.items()}
    sampled = [name for name in setups if name not in guided]  # a search has no rounds of drafting to show
    by_score = bool(guided) and rows[0].score is not None  # which is what a search spends its time on
    return Comparison(
        rows,
        record,
        {name: why for name, why in faults.items() if why},
        timelines,
        lossy=frozenset(name for name, setup in setups.items() if setup.exactness == "lossy"),
        objective="score" if by_score else "tokens_per_s",
        tie_breakers=["tokens_per_s"] if by_score else [],
        samples=[
            s for n in sampled for s in sample_outputs(n, replies[n], work.prompts, decoder.tokenizer, drafters[n])
        ],
        requests=request_rows(replies, work.prompts),
    )


def exclusion_reason(
    row: SummaryRow, setup: MethodConfig | None, target: ModelInfo, max_score_loss: float
) -> str | None:
    """Why a contender cannot be recommended."""
    if row.failed:
        return f"{row.failed} of its requests failed, and are left out of its figures"
    if setup and row.identical < 1 and target.is_bitwise and setup.exactness == "exact":
        return "it is declared exact, but its replies differ from plain's. Run `outrider verify` on it"
    if setup and setup.is_guided and row.score is not None and row.loss_basis == "agreement":
        return None  # it is meant to differ from plain, and must win on its score
    if setup and row.score_loss > max_score_loss and setup.exactness == "lossy":
        return f"it loses {row.score_loss:.3f} in {row.loss_basis} against plain, and {max_score_loss:g} is allowed"
    return None


def _check_peers(peers: Sequence[str], decoder: Decoder, work: Workload) -> None:
    for peer in peers:
        check_peer(peer)
    if peers and decoder.checkpoint.denoiser_spec:
        raise InputError(f"Peers decode left to right, and {decoder.config.model} is a diffusion model. Drop --peers.")
    for model in filter(None, (decoder.checkpoint, decoder.draft_checkpoint) if peers else ()):
        if (
            not model.is_fp8 and not model.is_loadable_by_transformers
        ):  # transformers would fill such tensors with random ones
            raise InputError(
                f"The tensor names of {model.name} have a wrapper's prefix, which peers cannot read. "
                "Save it again with save_pretrained, or drop --peers."
            )
    usual = vars(SamplingParams())
    changed = {name for _, params in work.jobs for name, value in vars(params).items() if value != usual[name]}
    unmet = sorted(changed - {"max_tokens", "seed"}) + ([] if work.load.is_serial else ["the load's flags"])
    if peers and unmet:
        raise InputError(
            f"Peers are compared greedily, one request at a time. Drop {', '.join(unmet)}, "
            "and give a log --temperature 0."
        )


def _check_any_succeeded(replies: Mapping[str, RepeatedOutputs]) -> None:
    for name, own in replies.items():
        if all(isinstance(reply, OutriderError) for reply in own[0]):
            raise OutriderError(f"Every request failed under {name}: {own[0][0]}")
