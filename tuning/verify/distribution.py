"""Tests that a method's samples follow the target's distribution, though they are not plain decoding's own.

After every prefix of the method's replies, plain decoding draws a few tokens afresh. If the method is sound, its
token is as likely to be any one of that group, so no bet on which one it is can gain on average. The test bets on
the traits that faults change. By Ville's inequality the stake ever grows 1/p-fold with probability at most p,
whatever the model and the filters. So the test may go on while it has a suspicion, at no cost in false alarms.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Output
from outrider.pipelines.registry.method import requirements_of
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.sampling.sampler import derive_key

SIGNIFICANCE_LEVEL = 1e-4
DEFAULT_TOKENS = 1024
_MAX_BATCHES = 4  # a sound method seldom needs a second
_RESAMPLES = 3  # leaves a third more variance than knowing the distribution would
_TOP_LOGPROBS = 128
_BET_SIZES = np.array([sign * 2.0**power for sign in (1, -1) for power in range(-2, 4)])
_FEATURE_NAMES = (  # in the order of `_features`
    "tokens that the target finds unlikely",
    "tokens from the target's tail",
    "repeated tokens",
    "tokens that the draft model favours",
    "tokens that a draft would be accepted with",
    "of the draft model's first choices",
)
_Floats = NDArray[np.float64]
_Logprobs = dict[int, float]  # of a model's likeliest tokens, best first
_Group = list[tuple[float, ...]]  # the traits of the method's token, and then of each redrawn one


@dataclass(frozen=True)
class DistributionResult:
    p_value: float  # an upper bound
    symptom: str | None  # of a method that failed


def check_distribution(
    decoder: Decoder, jobs: Sequence[Job], tokens: int = DEFAULT_TOKENS
) -> tuple[list[Output], DistributionResult]:
    """Samples the started method in rounds of `tokens`, for as long as the bets gain. It ends on plain."""
    if any(p.repetition_penalty != 1 and (p.presence_penalty or p.frequency_penalty) for _, p in jobs):
        raise InputError("Check repetition_penalty apart from the other two penalties: they cannot be tested together.")
    if any(params.grammar is not None for _, params in jobs):
        raise InputError("A sampled reply cannot be tested under a grammar. Drop it, or check at temperature 0.")
    config, outputs, groups = decoder.config, list[Output](), list[_Group]()
    with _draft_model(decoder) as drafter:
        for _ in range(_MAX_BATCHES):
            if outputs:
                decoder.start(method=config.method, options=config.options, max_batch=config.max_batch)
            samples = _sampling_requests(jobs, tokens, len(outputs))
            outputs += (replies := decoder.outputs(samples))
            decoder.start(method="plain", options={}, max_batch=64)
            groups += _groups(decoder, drafter, samples, replies)
            verdict = betting_test(np.array(groups))
            if verdict.symptom or verdict.p_value == 1:
                break
    return outputs, verdict


def betting_test(traits: _Floats) -> DistributionResult:
    """`traits` is [position, token, trait], with the method's token first. The stake is spread over every bet."""
    odds = np.exp(traits[..., None] * _BET_SIZES)
    gains = np.log(odds[:, 0] / odds.mean(1)).sum(0)
    p_value = math.exp(min(0, math.log(gains.size) - np.logaddexp.reduce(gains, axis=None)))
    trait, stake = np.unravel_index(gains.argmax(), gains.shape)
    symptom = f"too {'many' if _BET_SIZES[stake] > 0 else 'few'} {_FEATURE_NAMES[trait]}"
    return DistributionResult(p_value, symptom if p_value < SIGNIFICANCE_LEVEL else None)


def _sampling_requests(jobs: Sequence[Job], tokens: int, first: int) -> list[Job]:
    """Enough for that many `tokens` after the replies' first, which no acceptance rule chooses."""
    longer = [(ids, replace(params, max_tokens=max(params.max_tokens, 2))) for ids, params in jobs]
    copies = math.ceil(tokens / sum(params.max_tokens - 1 for _, params in longer))
    return [  # under one seed, replies to different prompts would share their noise
        (ids, replace(params, seed=derive_key(params.seed or 0, index), n=1, stop=(), ignore_eos=True))
        for index, (ids, params) in enumerate(longer * copies, first)
    ]


def _groups(plain: Decoder, drafter: Decoder | None, jobs: list[Job], outputs: list[Output]) -> Iterator[_Group]:
    for model in (plain, drafter):  # fills the prefix cache, or every draw of the first step would read its prompt
        _logprobs(model, [list(ids) for ids in dict.fromkeys(tuple(ids) for ids, _ in jobs)])
    for at in range(max(len(output.token_ids) for output in outputs)):  # in step, so that a draw costs one row
        live = [(job, out.token_ids) for job, out in zip(jobs, outputs, strict=True) if at < len(out.token_ids)]
        steps = [_next_token(job, reply[:at]) for job, reply in live]
        redrawn, guesses = plain.outputs(steps), _logprobs(drafter, [prefix for prefix, _ in steps])
        for index, ((_, reply), (prefix, _), draft) in enumerate(zip(live, steps, guesses, strict=True)):
            own = redrawn[index * _RESAMPLES : (index + 1) * _RESAMPLES]
            tokens = [reply[at], *(output.token_ids[0] for output in own)]
            yield [_features(token, prefix, _top(own[0]), draft) for token in tokens]


def _features(token: int, prefix: list[int], target: _Logprobs, draft: _Logprobs | None) -> tuple[float, ...]:
    """Each spans about 1. They decide only the test's power, so raw and truncated log-probabilities will do."""
    logprob = target.get(token, min(target.values()))
    ahead = sum(math.exp(other) for other in target.values() if other > logprob)
    favour = draft.get(token, min(draft.values())) - logprob if draft else 0.0
    is_first = token == next(iter(draft or ()), None)
    return min(-logprob / 8, 2), ahead, token in prefix, math.tanh(favour / 2), math.exp(min(favour, 0)), is_first


def _next_token(job: Job, reply: list[int]) -> Job:
    """Fresh draws of what follows `reply`. It becomes part of the prompt, so its penalties become biases."""
    ids, params = job
    bias = dict(params.logit_bias or {})
    if params.presence_penalty or params.frequency_penalty:
        for token in set(reply):
            bias[token] = bias.get(token, 0) - params.presence_penalty - params.frequency_penalty * reply.count(token)
    seed = derive_key(params.seed or 0, -1)  # a child that the method's own noise cannot descend from
    return ids + reply, replace(params, max_tokens=1, n=_RESAMPLES, seed=seed, logit_bias=bias, logprobs=_TOP_LOGPROBS)


@contextmanager
def _draft_model(decoder: Decoder) -> Iterator[Decoder | None]:
    """The draft model on its own, if the method uses one: most faults lean towards what it would say."""
    config = decoder.config
    if requirements_of(config).draft.use == "unused" or not decoder.draft_checkpoint:
        yield None
        return
    device = config.device if config.placement == "local" else "auto"
    draft = decoder.draft_checkpoint
    with Decoder(DecoderConfig(draft.name, revision=draft.revision, device=device, threads=config.threads)) as drafter:
        yield drafter


def _logprobs(model: Decoder | None, prefixes: Sequence[list[int]]) -> list[_Logprobs | None]:
    """None where there is no model, or the prefix is beyond its window or its vocabulary."""
    if model is None:
        return [None] * len(prefixes)
    fits = [len(ids) < model.max_model_len and max(ids) < model.checkpoint.vocab_size for ids in prefixes]
    params = SamplingParams(max_tokens=1, logprobs=_TOP_LOGPROBS)
    outputs = iter(model.outputs([(ids, params) for ids, fit in zip(prefixes, fits, strict=True) if fit]))
    return [_top(next(outputs)) if fit else None for fit in fits]


def _top(output: Output) -> _Logprobs:
    assert output.logprobs
    return output.logprobs[0].top
