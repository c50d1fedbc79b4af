"""Checks that the tests of several draft heads share."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.support.decoders import LETTERS, PROMPTS, assert_nothing_held, decoder, drafter_of, run, total

NUM_CANDIDATES = 5


def assert_expansions_match(expected_logits, target, draft, deepest, prompts=PROMPTS[1:], **settings):
    """Compares every expansion in a running engine with `expected_logits(committed tokens, drafted path)`.

    The prompts are batched and read in chunks. The bias leaves four tokens, so drafts are both accepted and rejected.
    """
    options = {"nodes": NUM_CANDIDATES, "min_gain": 0.0}
    made = decoder("opt-tree", target, draft, options, prefill_chunk=7, **settings)
    expander, seen = drafter_of(made).expander, []
    expand = expander.expand

    def recording(frontiers, num_candidates):
        probs = expand(frontiers, num_candidates)
        seen.extend((list(h.tokens), node.path, probs.get(node)) for h, own in frontiers.items() for node in own)
        return probs

    expander.expand = recording
    outputs = run(made, prompts, max_tokens=7, logit_bias=LETTERS)
    assert_nothing_held(made)
    assert 0 < total(outputs, "accepted") < total(outputs, "drafted")

    bias = torch.zeros(made.checkpoint.vocab_size).index_fill(0, torch.tensor(list(LETTERS)), 50)
    assert max(len(path) for _, path, probs in seen if probs) >= deepest
    for tokens, path, probs in seen:
        with torch.no_grad():
            logits = expected_logits(tokens, path)
        if logits is None:
            assert not probs
            continue
        expected = (logits + bias).log_softmax(0)
        assert probs and torch.tensor(list(probs.values())).log().tolist() == pytest.approx(
            expected[list(probs)].tolist(), abs=2e-3
        )
        assert next(iter(probs)) == expected.argmax()


def assert_same_drafts_on_a_prefix_hit(method, target, draft, options=None):
    """A second turn that reuses the first turn's prefix must get the very drafts that it gets from empty caches."""

    def drafts_for(made, prompt):
        drafter, drafts = drafter_of(made), []
        propose = drafter.propose

        def recording(syncs):
            trees = propose(syncs)
            drafts.extend((tree.tokens, tree.parents, tree.confidences) for tree in trees)
            return trees

        with patch.object(drafter, "propose", recording):
            [output] = run(made, [prompt], max_tokens=12, logit_bias=LETTERS)
        assert_nothing_held(made)
        return output, drafts

    prompt = [7 * i % 256 for i in range(300)]  # more than one chunk, for the target and for the head
    first, _ = drafts_for(made := decoder(method, target, draft, options, prefill_chunk=100), prompt)
    turn = [*prompt, *first.token_ids, 1, 2, 3]
    hit, drafts = drafts_for(made, turn)
    miss, expected = drafts_for(decoder(method, target, draft, options, prefill_chunk=100), turn)
    assert hit.stats.cached_tokens >= len(prompt) and not miss.stats.cached_tokens
    assert drafts == expected and miss.stats.drafted


def randomized(module, seed=1):
    """Gives the module weights that are large enough for every input to matter, and norm weights other than 1."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        weight.data = (weight.ndim == 1) + 0.15 * torch.randn(weight.shape, generator=generator)
    return module.eval()


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
