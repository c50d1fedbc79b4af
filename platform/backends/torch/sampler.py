"""From logits to tokens, in torch. This is the reference that csrc/draw.h is tested against."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.platform.core.segments import LogitAdjustments, OutputSpec, Readout, SamplingMetadata

_WORD = 0xFFFFFFFF


def sample_logits(logits: Tensor, want: OutputSpec) -> Readout:
    """Reduces the logits of the wanted rows."""
    readout = Readout(logits=logits.float() if want.logits else None)
    if not want.sampling:
        readout.logprob_stats = np.zeros((0, 4), np.float32) if want.logprob_stats else None
        return readout
    want = want.clamped_to(logits.shape[1])
    logits = logits[:, : want.vocab_size].float()
    edited = [
        _edit(row, draw.adjustments) if draw.adjustments else row
        for row, draw in zip(logits, want.sampling, strict=True)
    ]
    scores = torch.stack([_scores(row, draw) for row, draw in zip(edited, want.sampling, strict=True)])
    tokens = _rank(scores, want.num_candidates)
    readout.confidences = scores.softmax(-1).gather(1, tokens).tolist()
    if want.num_logprobs:
        logprobs, best = logits.log_softmax(-1), _rank(logits, want.num_logprobs)
        rows = zip(best.tolist(), logprobs.gather(1, best).tolist(), strict=True)
        readout.alternatives = [dict(zip(ids, values, strict=True)) for ids, values in rows]
        readout.logprobs = logprobs.gather(1, tokens[:, :1])[:, 0].tolist()
    if want.logprob_stats:
        readout.logprob_stats = _spreads(torch.stack(edited), tokens[:, :1]).numpy(force=True)
        drawn = zip(edited, want.sampling, tokens[:, 0], strict=True)
        readout.processed_logprobs = [
            float(_tempered(row, d).log_softmax(0)[id]) if d.temperature else 0.0 for row, d, id in drawn
        ]
    tokens[:, 0].masked_fill_(~(logits.amax(-1).isfinite() & scores.amax(-1).isfinite()), -1)
    readout.tokens = tokens.tolist()
    return readout


def sampling_probs(logits: Tensor, draw: SamplingMetadata) -> Tensor:
    """The distribution of one row's draw, which has a temperature."""
    return _tempered(_edit(logits, draw.adjustments) if draw.adjustments else logits, draw).softmax(0)


def gumbel_noise(key: int, size: int, device: torch.device) -> Tensor:
    """Noise for each token id, from an integer hash, so that every device draws the same uniform bits."""
    ids = torch.arange(size, device=device)
    bits = _scramble(_scramble((ids + (key & _WORD)) & _WORD) ^ key >> 32)
    uniform = ((bits >> 9).float() + 0.5) * 2**-23
    return -(-uniform.log()).log()


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _rank(scores: Tensor, count: int) -> Tensor:
    """The best ids of each row. The first is argmax's, which gives a tie to the lower id however many are ranked."""
    first = scores.argmax(-1, keepdim=True)
    return first if count == 1 else scores.scatter(1, first, math.inf).topk(count).indices


def _tempered(logits: Tensor, draw: SamplingMetadata) -> Tensor:
    gaps = logits - logits.max()
    return (gaps / draw.temperature).masked_fill(gaps < _floor(gaps, draw), -math.inf)


def _scores(logits: Tensor, draw: SamplingMetadata) -> Tensor:
    if not draw.temperature:
        return logits
    gaps = logits - logits.max()
    noisy = gaps + draw.temperature * gumbel_noise(draw.noise_key, len(gaps), gaps.device)
    return noisy.masked_fill(gaps < _floor(gaps, draw), -math.inf)


def _spreads(logits: Tensor, drawn: Tensor) -> Tensor:
    logprobs = pad(logits.log_softmax(-1), (0, 1), value=-math.inf)  # so that even a lone token has a runner-up
    entropy = torch.special.entr(logprobs.exp()).sum(-1, keepdim=True)
    return torch.cat((logprobs.gather(1, drawn), logprobs.topk(2).values, entropy), 1)


def _edit(logits: Tensor, edits: LogitAdjustments) -> Tensor:
    inside = (edits.token_ids >= 0) & (edits.token_ids < len(logits))
    ids = torch.as_tensor(edits.token_ids[inside], device=logits.device).long()
    bias, repeated, penalty = torch.as_tensor(edits.amounts[inside], device=logits.device).unbind(1)
    biased = logits[ids] + bias
    discouraged = torch.where(biased > 0, biased / edits.repetition_penalty, biased * edits.repetition_penalty)
    edited = logits.index_put((ids,), torch.where(repeated > 0, discouraged, biased) - penalty)
    if edits.token_bitmask is not None:
        edited.masked_fill_(torch.as_tensor(edits.banned_mask(len(logits)), device=logits.device), -math.inf)
    return edited


def _floor(gaps: Tensor, draw: SamplingMetadata) -> Tensor:
    """The least gap below the best logit that top-k, top-p and min-p, in that order, let through. Ties stay."""
    floor = gaps.new_tensor(-math.inf)
    if 0 < draw.top_k < len(gaps):
        floor = gaps.topk(draw.top_k).values[-1]
    if draw.top_p < 1:
        ordered = gaps[~(gaps < floor)].sort(descending=True).values  # never empty, even if the gaps are NaN
        mass = (ordered / draw.temperature).exp().cumsum(0)
        floor = ordered[(mass[:-1] < draw.top_p * mass[-1]).sum()]
    return floor.clamp(min=draw.temperature * math.log(draw.min_p)) if draw.min_p else floor
