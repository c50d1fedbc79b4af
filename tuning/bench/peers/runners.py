"""Other engines as contenders: peers on this machine, and a server that is already running."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.platform.core.errors import OutriderError
from outrider.platform.prompts import Prompt
from outrider.platform.requests import read_request
from outrider.platform.requests.output_parser import ChatOutputParser
from outrider.platform.text.detokenizer import IncrementalDetokenizer
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.bench.measure import RepeatedOutputs, TimedOutput, WorkloadRunner
from outrider.tuning.bench.peers import open_peer
from outrider.tuning.bench.peers.base import Peer, PeerConfig
from outrider.tuning.bench.workload import Workload
from outrider.tuning.method_config import BASELINE

if TYPE_CHECKING:
    from outrider.tuning.bench.peers.endpoint import EndpointClient, EndpointOutput


@contextmanager
def peer_runners(
    decoder: Decoder, peers: Sequence[str], jobs: Sequence[Job]
) -> Iterator[tuple[dict[str, WorkloadRunner], dict[str, str]]]:
    """Every variant of the peers, on the decoder's weights and threads, with a note on how each is set."""
    contenders: dict[str, WorkloadRunner] = {}
    notes: dict[str, str] = {}
    with ExitStack() as stack:
        for name in peers:
            peer = open_peer(name, _peer_config(decoder, jobs))
            stack.callback(peer.close)
            contenders |= {variant: partial(_run_peer, peer, variant) for variant in peer.variants}
            notes |= peer.notes
        yield contenders, notes


def run_endpoint(endpoint: "EndpointClient", tokenizer: Tokenizer, work: Workload) -> list[TimedOutput | OutriderError]:
    """A server sends text, so its ids are ours for that text, and so is its count of them if it reports none."""
    results = endpoint.run(work.prompts, [params for _, params in work.jobs], work.load, work.raw)
    served = [own for own in results if not isinstance(own, OutriderError)]
    ids = {id(own): tokenizer.encode(own.text, special_tokens=False) for own in served}
    counts = {id(own): own.tokens or max(1, len(ids[id(own)])) for own in served}  # an empty reply has an end token
    stays = [(own.arrived_s, own.chunk_times_s[-1], counts[id(own)]) for own in served]
    charged = dict(zip(counts, work.load.attributed_seconds(stays), strict=True))

    def reply(own: "EndpointOutput") -> TimedOutput:
        count, piece_s = counts[id(own)], [at - own.arrived_s for at in own.chunk_times_s]
        # A reply that came in one piece has no time after its first token, and is charged all of its own.
        apart = work.load.is_serial and not work.include_prefill and len(piece_s) > 1
        tokens, seconds = (count - 1, piece_s[-1] - piece_s[0]) if apart else (count, charged[id(own)])
        return TimedOutput(
            ids[id(own)], tokens, seconds, 0, 0, None, text=own.text, chunk_times_s=piece_s, reported_tokens=count
        )

    return [own if isinstance(own, OutriderError) else reply(own) for own in results]


def restore_markers(
    served: RepeatedOutputs, plain: RepeatedOutputs, decoder: Decoder, work: Workload
) -> RepeatedOutputs:
    """Gives plain's text to each served reply that is plain's but for the markers of reasoning and tool calls.

    A server sends those parts in fields of their own, and leaves out the markers that the model wrote around them.
    """

    def restored(
        index: int, own: TimedOutput | OutriderError, ours: TimedOutput | OutriderError
    ) -> TimedOutput | OutriderError:
        if isinstance(own, TimedOutput) and isinstance(ours, TimedOutput) and own.text != ours.text:
            is_same = own.text == _text_as_served(ours, decoder, work.prompts[index], work.jobs[index], work.raw)
            return replace(own, text=ours.text) if is_same else own
        return own

    return [
        [restored(index, *pair) for index, pair in enumerate(zip(*repeat, strict=True))]
        for repeat in zip(served, plain, strict=True)
    ]


def _text_as_served(reply: TimedOutput, decoder: Decoder, prompt: Prompt, job: Job, raw: bool) -> str | None:
    """The reply's reasoning, content and tool calls, joined as `EndpointClient` joins them. None if it is not a chat's."""
    (ids, params), tokenizer = job, decoder.tokenizer
    if raw or prompt.raw or prompt.token_ids is not None or not tokenizer.has_chat_template:
        return None
    dialect, names = decoder.request_processor.chat_format, []
    thinking = dialect.reasoning_state(
        IncrementalDetokenizer.for_reply(tokenizer, [], (), dialect.special_marker_ids()).extend(ids[-16:])
    )
    if (body := prompt.request_body(params, False)) is not None:
        prepared = decoder.prepare(read_request(body))
        thinking, names = (
            prepared.reasoning_state,
            [each.name for each in prepared.tool_config.functions] if prepared.tool_config else [],
        )
    marked = IncrementalDetokenizer.for_reply(tokenizer, ids, params.stop_strings, dialect.special_marker_ids())
    text = marked.extend([id for id in reply.token_ids if params.ignore_eos or id not in tokenizer.eos_token_ids])
    parts = ChatOutputParser(thinking, dialect.tool_call_format, names).parse(text + marked.flush(), is_last=True)
    calls = (call["function"]["name"] + call["function"]["arguments"] for call in parts.get("tool_calls", ()))
    return "".join([parts.get("reasoning", ""), parts.get("content", ""), *calls])


def _run_peer(peer: Peer, variant: str, work: Workload) -> list[TimedOutput | OutriderError]:
    replies: list[TimedOutput | OutriderError] = []
    for prompt, params in work.jobs:
        own = peer.decode(variant, prompt, params.max_tokens)
        count = len(own.token_ids)
        timed = (count, own.prefill_s + own.decode_s) if work.include_prefill else (count - 1, own.decode_s)
        replies.append(TimedOutput(own.token_ids, *timed, len(prompt), own.prefill_s, own.target_passes))
    return replies


def _peer_config(decoder: Decoder, jobs: Sequence[Job]) -> PeerConfig:
    draft = decoder.draft_checkpoint
    decoder.start(method="speculative" if draft else BASELINE, options={})  # to learn how each model is loaded
    target = decoder.model_info["target"]
    return PeerConfig(
        model=decoder.checkpoint.folder,
        draft=draft.folder if draft else None,
        threads=target.threads,
        device=target.device,
        draft_quantization=decoder.model_info["draft"].quantization if draft else None,
        end_ids=tuple(sorted(decoder.tokenizer.eos_token_ids)),
        max_model_len=max(len(prompt) + params.max_tokens for prompt, params in jobs),
    )
