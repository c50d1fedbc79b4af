"""Records what the real models say along the target's own replies, for stand-ins to serve at any stated speed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Output
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.backends.simulated.replay import NO_TEXT, Recording, ReplayLoader, sampling_key, text_key
from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, SamplingMetadata, Segment
from outrider.platform.profiling.cost import ModelProfile
from outrider.platform.sampling.sampler import Sampler

_TOP_K = 32
_CHUNK = 256
_BATCH = 16
_MAX_PASS_MS = 60_000


def parse_pass_times(milliseconds: Mapping[str, object], decoder: Decoder) -> dict[str, float]:
    """Seconds for a pass of each of the decoder's models."""
    if decoder.checkpoint.denoiser_spec:
        raise InputError(f"{decoder.config.model} is a diffusion model, which cannot be replayed. Drop --stand-in.")
    roles = ["target", "draft"] if decoder.config.draft else ["target"]
    times = {role: ms / 1e3 for role, ms in milliseconds.items() if type(ms) in (int, float) and 0 < ms <= _MAX_PASS_MS}  # type: ignore[operator]
    if times.keys() != set(roles) or len(times) != len(milliseconds):
        wanted = " ".join(f"--stand-in {role}=MS" for role in roles)
        raise InputError(f"Give each model the milliseconds that its pass takes, up to {_MAX_PASS_MS:,}: {wanted}.")
    return times


def record(decoder: Decoder, jobs: Sequence[Job]) -> dict[str, Recording]:
    """One plain decode of the target, and one teacher-forced pass of the draft model. The decoder is a local one."""
    decoder.start(method="plain", options={}, max_batch=_BATCH)
    outputs, draft, vocabulary = decoder.outputs(jobs), decoder.draft_checkpoint, decoder.checkpoint.vocab_size
    drafter = draft and load_model(draft, plan_model(draft, decoder.config, "draft"))
    recordings: dict[str, Recording] = {"target": {}, "draft": {}} if drafter else {"target": {}}
    for job, output in zip(jobs, outputs, strict=True):
        tokens, draws = job[0] + output.token_ids, _sampling_metadata(decoder.config.model_source, job, output)
        texts = list(accumulate(tokens, text_key, initial=NO_TEXT))[len(job[0]) :]
        keys = [(text, sampling_key(draw)) for text, draw in zip(texts, draws, strict=False)]
        recordings["target"] |= zip(keys, (([token], [1.0]) for token in output.token_ids), strict=True)
        if drafter:
            recordings["draft"] |= zip(keys, _top_k_at_rows(drafter, tokens[:-1], draws, vocabulary), strict=False)
    return recordings


def record_locally(config: DecoderConfig, jobs: Sequence[Job]) -> dict[str, Recording]:
    """In this process, wherever the config would put its models."""
    with Decoder(replace(config.on_one_device(), method="plain", options={})) as decoder:
        if decoder.head:
            raise InputError(
                f"{config.draft} is {decoder.head.description}, for which there is no stand-in. Use a draft model."
            )
        return record(decoder, jobs)


def replay_loaders(recordings: Mapping[str, Recording], seconds: Mapping[str, float]) -> dict[str, ReplayLoader]:
    return {role: ReplayLoader(recording, ModelProfile.flat(seconds[role])) for role, recording in recordings.items()}


def _sampling_metadata(model: ModelSource, job: Job, output: Output) -> list[SamplingMetadata]:
    prompt, params = job
    sampler = Sampler.for_request(model, len(prompt), params, output.seed, output.sample)
    return [sampler.metadata(prompt + output.token_ids[:count]) for count in range(len(output.token_ids))]


def _top_k_at_rows(
    model: Model, tokens: list[int], draws: list[SamplingMetadata], vocabulary: int
) -> list[tuple[list[int], list[float]]]:
    """At each of the last rows, for which `draws` are, as far as the model's window and cache reach."""
    first, end = len(tokens) - len(draws), min(len(tokens), model.max_model_len, model.num_kv_slots)
    slots, guesses = np.arange(end, dtype=np.int32), list[tuple[list[int], list[float]]]()
    for start in range(0, end, _CHUNK):
        rows = range(start, min(start + _CHUNK, end))
        wanted = [row for row in rows if row >= first]
        own = [draws[row - first] for row in wanted]
        want = OutputSpec([row - start for row in wanted], own, _TOP_K, vocab_size=vocabulary)
        known = [tokens[row] if tokens[row] < model.vocab_size else 0 for row in rows]
        [readout] = model.run([Segment(known, rows, slots[start : rows.stop], slots[:start], want)])
        guesses += zip(readout.tokens, readout.confidences, strict=True)
    return guesses
