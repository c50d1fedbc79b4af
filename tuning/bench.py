"""Compares methods, and other engines, with plain decoding."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.heads.finding import Draft
from outrider.pipelines.loaded import Loaded
from outrider.pipelines.method import find_method
from outrider.pipelines.timeline import Event
from outrider.platform.errors import InputError, OutriderError, unknown
from outrider.platform.sampling import SamplingParams
from outrider.tuning import own_runs
from outrider.tuning.comparison import Comparison
from outrider.tuning.measure import BASELINE, Contender, Progress, Replies, Setup, no_progress, race
from outrider.tuning.peers import check_peer
from outrider.tuning.quality import MAX_SCORE_LOSS, Judge
from outrider.tuning.record import conditions
from outrider.tuning.rivals import ask_endpoint, peer_contenders, restore_markers
from outrider.tuning.samples import request_rows, samples
from outrider.tuning.scoring import Scoring
from outrider.tuning.summary import Row, summarize
from outrider.tuning.variants import parse_variant
from outrider.tuning.workload import Workload

if TYPE_CHECKING:
    from outrider.tuning.endpoint import Endpoint

FORMAT_VERSION = 1
ENDPOINT = "endpoint"  # the name of its row


def setups_for(methods: Sequence[str], options: Mapping[str, Any], saved: Setup | None = None) -> dict[str, Setup]:
    """Plain first, then each method by its label, with those of `options` that it has.

    A method may carry options of its own, as in `speculative:draft_length=2`, which override `options`. `saved` is a
    decoder file's. Its options lie under the others for its own method, and its canvas for every method.
    """
    variants = [parse_variant(text) for text in methods]
    if repeated := [label for label, count in Counter(own.label for own in variants).items() if count > 1]:
        raise InputError(f"--methods lists {repeated[0]} twice. Give each its own options, as in METHOD:KEY=VALUE.")
    setups, known, used = {}, set[str](), set[str]()
    for label, method, own in [parse_variant(BASELINE), *variants]:
        under = {} if saved is None else (saved if find_method(saved.method) is method else saved.baseline).options
        declared = method.describe_options(values := {**under, **options, **own})
        if strays := [key for key in own if key not in declared]:
            raise unknown(f"{method.name} option", strays[0], declared)
        setups[label] = Setup(method.name, {key: value for key, value in values.items() if key in declared})
        known |= declared.keys()
        used |= declared.keys() - own.keys()
        if own and setups[label].exactness != "lossy" and setups[label].baseline != setups[BASELINE]:
            raise InputError(f"{label} has another canvas than plain, so it cannot match plain. Use --set for that.")
    for name in options:
        if name not in known:
            raise unknown("option", name, known)
        if name not in used:
            raise InputError(f"--set {name} has no effect, since every method that has it sets its own. Drop one.")
    return setups


def bench(
    decoder: Decoder,
    setups: Mapping[str, Setup],
    work: Workload,
    *,
    repeats: int = 1,
    peers: Sequence[str] = (),
    endpoint: "Endpoint | None" = None,
    scoring: Scoring | None = None,
    max_score_loss: float = MAX_SCORE_LOSS,
    progress: Progress = no_progress,
    decoder_for: Callable[[Setup], Decoder] | None = None,
    forgiving: bool = False,
) -> Comparison:
    """`decoder_for` may give each setup another decoder of the same models, as a replay does.

    If it is `forgiving`, a method that cannot run at all is only a row of failures.
    """
    if decoder.checkpoint.denoising:
        setups = {name: setup for name, setup in setups.items() if setup.method != "auto"}  # which is plain again
    scoring = scoring or Scoring()
    judge = Judge(work.prompts, scoring, decoder.tokenizer.decode)
    _check_peers(peers, decoder, work)
    check_setups(decoder, setups.values())
    guided = [name for name, setup in setups.items() if setup.is_guided]
    work = replace(work, whole=work.whole or bool(guided))
    hosts, timelines = dict[str, dict[str, Loaded]](), dict[str, dict[str, list[Event]]]()

    def run(name: str, work: Workload) -> own_runs.Results:
        own = decoder_for(setups[name]) if decoder_for else decoder
        try:
            replies = own_runs.run(own, setups[name], work)
        except Exception as error:
            if not forgiving:
                raise
            replies = [OutriderError(own_runs.cause(error))] * len(work)
        hosts[name], timelines[name] = own.loaded, own.timeline() if own.rigging.traced else {}
        return replies

    contenders: dict[str, Contender] = {name: partial(run, name) for name in setups}
    if endpoint:
        contenders[ENDPOINT] = partial(ask_endpoint, endpoint, decoder.tokenizer)
    with peer_contenders(decoder, peers, work.jobs) as (others, notes):
        replies = race(contenders | others, work, repeats, progress)
    _check_answered({BASELINE: replies[BASELINE]} if forgiving else replies)
    if endpoint:
        replies[ENDPOINT] = restore_markers(replies[ENDPOINT], replies[BASELINE], decoder, work)

    models = {"target": hosts[BASELINE]["target"]}
    for role, host in (("draft", "writer"), ("draft", "draft"), ("reward", "reward 1")):
        if model := next((own[host] for own in hosts.values() if host in own), None):
            models[role] = model
    record = conditions(models, work) | {
        "repeats": repeats,
        "devices": decoder.config.devices,
        "hosts": {name: {host: each.description for host, each in own.items()} for name, own in hosts.items()},
        "stand_ins": bool(decoder.rigging.loaders or decoder_for),
        "options": {name: setup.options for name, setup in setups.items()},
        "peers": notes,
        "endpoint": {ENDPOINT: endpoint.url} if endpoint else {},
        "denoiser": bool(decoder.checkpoint.denoising),
        "guided": guided,
        "timed_whole": work.whole,
        "scorers": dict(Counter(filter(None, map(scoring.scorer_for, work.prompts)))),  # how many prompts each has
        "max_score_loss": max_score_loss,
    }
    # In a batch the categories share their passes, so only a lone request has a speed of its own.
    rows = summarize(replies, [prompt.category for prompt in work.prompts] if work.load.is_lone else (), judge)
    faults = {row.method: fault(row, setups.get(row.method), models["target"], max_score_loss) for row in rows}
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
        samples=[s for n in sampled for s in samples(n, replies[n], work.prompts, decoder.tokenizer, drafters[n])],
        requests=request_rows(replies, work.prompts),
    )


def check_setups(decoder: Decoder, setups: Iterable[Setup]) -> None:
    """Refuses what would otherwise come to light only when a setup's turn came."""
    configs = [setup.of(decoder.config) for setup in setups]
    drafting = {Draft.of(config): config for config in configs if "draft" in decoder.check(config)}
    for config in drafting.values() or [decoder.config]:
        decoder.check_weights(bool(drafting), config)


def fault(row: Row, setup: Setup | None, target: Loaded, max_score_loss: float) -> str | None:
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
    if peers and decoder.checkpoint.denoising:
        raise InputError(f"Peers decode left to right, and {decoder.config.model} is a diffusion model. Drop --peers.")
    for model in filter(None, (decoder.checkpoint, decoder.draft_checkpoint) if peers else ()):
        if not model.is_fp8 and not model.has_stock_files:  # transformers would fill such tensors with random ones
            raise InputError(
                f"The tensor names of {model.name} have a wrapper's prefix, which peers cannot read. "
                "Save it again with save_pretrained, or drop --peers."
            )
    usual = vars(SamplingParams())
    changed = {name for _, params in work.jobs for name, value in vars(params).items() if value != usual[name]}
    unmet = sorted(changed - {"max_tokens", "seed"}) + ([] if work.load.is_lone else ["the load's flags"])
    if peers and unmet:
        raise InputError(
            f"Peers are compared greedily, one request at a time. Drop {', '.join(unmet)}, "
            "and give a log --temperature 0."
        )


def _check_answered(replies: Mapping[str, Replies]) -> None:
    for name, own in replies.items():
        if all(isinstance(reply, OutriderError) for reply in own[0]):
            raise OutriderError(f"Every request failed under {name}: {own[0][0]}")
