"""Every decode loop applies the configured acceptance rule.

The real engine decodes toy models once for every outcome of its random choices, which gives the exact distribution.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry import method as registry
from outrider.pipelines.speculative.acceptance.rejection import REJECTION_SAMPLING
from outrider.pipelines.speculative.acceptance.verified import Verified
from outrider.pipelines.speculative.loops import overlapped, pipelined, sequential, target_passes
from outrider.pipelines.speculative.rng import KeyedRNG
from outrider.pipelines.workers.executor import ExecutorOverrides
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Readout
from tests.support.decoders import LETTERS, UNQUANTISED, assert_nothing_held, decoder, params, replies, run, total
from tests.support.enumeration import PROMPT, TARGET_SAMPLE, TOKENS, distance, outcomes, plain, sampled, toy
from tests.support.spd import random_spd_module

TARGET, DRAFT = 0, 1
FIRST_TOKEN = 0  # comes from the prefill, which no rule judges
LOOPS = {
    "pearl": {"draft_length": 2},
    "specbranch": {"draft_length": 2, "branches": 4, "threshold": 0.5},
    "saguaro": {"draft_length": 2, "branches": 1},
    "spd": {"stages": 2},
}


class ToyModel(Model):
    """Gives `toy(role, path)` at each row, where the path is the reply after its first token."""

    vocab_size, max_model_len, num_kv_slots, weight_bytes, slot_bytes, description = TOKENS + 1, 64, 64, 1, 1, "a toy"

    def __init__(self, role, checkpoint, plan, layers):
        self.role, self.tokens = role, {}

    def run(self, segments):
        return list(map(self.read_out, segments))

    def read_out(self, segment):
        self.tokens |= zip(segment.slots.tolist(), segment.tokens, strict=True)
        spec, keys, mask = segment.output_spec, segment.key_slots.tolist(), segment.tail_mask
        seen = (np.concatenate((np.ones(len(keys) - mask.shape[1], bool), mask[row])) for row in spec.rows)
        texts = [[self.tokens[keys[key]] for key in np.flatnonzero(own)] for own in seen]
        probs = [toy(self.role, tuple(text[len(PROMPT) + 1 :])) for text in texts]
        if spec.hidden_states:  # an earlier pipeline stage
            return Readout(hidden_states=torch.zeros(len(segment), 1))
        if self.role == DRAFT:
            ranks = [np.argsort(-own)[: spec.num_candidates] for own in probs]
            return Readout(
                [own.tolist() for own in ranks], [p[own].tolist() for p, own in zip(probs, ranks, strict=True)]
            )
        tokens = [[FIRST_TOKEN if text == PROMPT else TARGET_SAMPLE] for text in texts]
        return Readout(tokens, logits=torch.tensor(np.log(probs)) if spec.logits else None)

    export_kv = import_kv = None


@pytest.fixture
def reply_distribution(tiny, monkeypatch):
    """The exact distribution of the `length` tokens that follow a reply's first."""

    def make_commit(sequence, readout, rows, tokens, *rest, **named):
        """The target's own sample is enumerated only when it is committed."""
        if tokens[-1] == TARGET_SAMPLE:
            path = (*sequence.tokens[len(PROMPT) + 1 :], *tokens[:-1])
            tokens = [*tokens[:-1], KeyedRNG(0, 0).pick(plain(sequence.request.params, path))]
        return target_passes.make_commit(sequence, readout, rows, tokens, *rest, **named)

    for loop in (overlapped, pipelined, sequential):
        monkeypatch.setattr(loop, "make_commit", make_commit)

    def enumerate_replies(method, options, sampling, length):
        loaders = {"target": partial(ToyModel, TARGET), "draft": partial(ToyModel, DRAFT)}
        config = DecoderConfig(tiny(), method, tiny(), LOOPS[method] | options, threads=1)
        job = PROMPT, params(max_tokens=1 + length, temperature=sampling.temperature, top_k=sampling.top_k)
        law, accepted = defaultdict(float), 0.0
        with Decoder(config, ExecutorOverrides(loaders)) as made:
            for [output], prob in outcomes(lambda: made.outputs([job])):
                law[tuple(output.token_ids[1:])] += prob
                accepted += prob * output.stats.accepted
        return law, accepted

    return enumerate_replies


@pytest.mark.parametrize(
    ("method", "rule"), [*((method, "rejection") for method in LOOPS), ("pearl", "block"), ("saguaro", "block")]
)
def test_a_reply_has_exactly_the_targets_distribution(reply_distribution, method, rule):
    for sampling, length in (
        (sampled(), 3),
        (sampled(temperature=0.7, top_k=2), 5 if method in ("pearl", "spd") else 4),
    ):
        law, accepted = reply_distribution(method, {"rule": rule}, sampling, length)
        assert distance(law, partial(plain, sampling)) < 1e-7
        assert accepted > 0.5


@pytest.mark.parametrize("method", ["pearl", "saguaro", "spd"])
def test_a_lossy_rule_changes_the_distribution_as_it_should(reply_distribution, method):
    """With this threshold every draft token is accepted, so a drafted token follows the draft model."""
    options = {"rule": "fuzzy-sd", "divergence": "tv", "threshold": 1}
    law, _ = reply_distribution(method, options, sampled(), 3)
    assert distance(law, lambda path: toy(DRAFT if len(path) < 2 else TARGET, path)) < 1e-7
    assert distance(law, partial(plain, sampled())) > 0.01


def test_specbranch_applies_a_lossy_rule_at_its_forks(reply_distribution, monkeypatch):
    def accept_first_child(tree, readout, sampling):
        verified = Verified(tree, readout, sampling)
        return verified.descend(lambda row: next(iter(verified.children(row))))

    lossy = replace(REJECTION_SAMPLING, accept=accept_first_child, exactness="lossy")
    monkeypatch.setitem(registry._METHODS, "specbranch", replace(registry.find_method("specbranch"), rule=lossy))
    law, _ = reply_distribution("specbranch", {}, sampled(), 3)
    assert distance(law, lambda path: toy(DRAFT if len(path) < 2 else TARGET, path)) < 1e-7


@pytest.mark.parametrize("method", LOOPS)
def test_rejection_sampling_keeps_to_the_request(tiny, method):
    expected = replies(run(decoder("plain", tiny())))
    made = decoder(method, tiny(), tiny(blur=0.1), LOOPS[method] | {"rule": "rejection"})
    assert replies(run(made)) == expected
    for output in (outputs := run(made, temperature=1, top_k=5, logprobs=5)):
        for token, entry in zip(output.token_ids, output.logprobs, strict=True):
            assert entry.logprob == pytest.approx(entry.top[token], abs=1e-5)
    assert 0 < total(outputs, "accepted") < total(outputs, "drafted")
    for output in run(made, temperature=1, grammar='start: /[a-d]{3,9}/ "forced" /[ab]{4}/', ignore_eos=False):
        assert output.text[-10:-4] == "forced"
    assert total(run(made, temperature=1, logit_bias=LETTERS), "accepted")
    assert_nothing_held(made)


def test_rules_give_the_same_replies_on_ray_actors(tiny, embedded_ray):
    """The target's logits and the draft's distributions then cross between processes."""
    config = DecoderConfig(tiny(), "plain", tiny(blur=0.1), quantization=UNQUANTISED, threads=1)
    with Decoder(replace(config, placement="ray")) as remote, Decoder(config) as local:
        for method, rule in product(("pearl", "spd"), ("rejection", "fuzzy-sd")):
            for made in (remote, local):
                made.start(method=method, options=LOOPS[method] | {"rule": rule})
            there, here = (run(made, temperature=1, top_k=5, logprobs=2) for made in (remote, local))
            assert replies(there) == replies(here), (method, rule)
            assert total(there, "accepted") == total(here, "accepted") > 0


def test_a_trained_pipeline_module_samples_its_drafts_for_rejection_sampling(tiny, tmp_path, monkeypatch):
    target, drafts, accept_ahead = tiny(num_hidden_layers=4), [], pipelined.accept_ahead
    random_spd_module(tmp_path, target)
    monkeypatch.setattr(pipelined, "accept_ahead", lambda *given: drafts.append(given[2].draft) or accept_ahead(*given))
    made = decoder("spd", target, str(tmp_path), {"rule": "rejection"})
    assert total(run(made, temperature=1, logit_bias=LETTERS), "accepted")
    distributions = [draft.proposal_probs[1] for draft in drafts if draft.tokens]
    assert all(len(q) > 1 and sum(q.values()) == pytest.approx(1) for q in distributions) and distributions
    assert_nothing_held(made)


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("specbranch", {"rule": "block"}, "judges only a chain, and specbranch drafts a tree"),
        ("specbranch", {"rule": "fuzzy-sd"}, "both have an option named threshold"),
        ("dyspec", {"rule": "judge-decoding"}, "judges only a chain, and dyspec drafts a tree"),
        ("pearl", {"rule": "judge-decoding"}, "before the target has computed that state"),
        ("spd", {"rule": "judge-decoding"}, "before the target has computed that state"),
        ("saguaro", {"rule": "judge-decoding"}, "needs a judge"),
        ("pearl", {"rule": "gbv"}, "must be one of match, rejection, block, fuzzy-sd"),
        ("pearl", {"rule": "rejection", "divergence": "tv"}, "Unknown pearl option 'divergence'"),
    ],
)
def test_an_impossible_combination_is_refused_before_a_model_loads(tiny, method, options, cause):
    with pytest.raises(InputError, match=cause):
        Decoder(DecoderConfig(tiny(), method, tiny(), options))
