"""Records what a head's expander says inside a running engine, to be compared with a computation from scratch."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.decoders import LETTERS, PROMPTS, assert_nothing_held, decoder, drafter_of, run, total

CHOICES = 5


def assert_expansions_match(expected_logits, target, draft, deepest, prompts=PROMPTS[1:], **settings):
    """`expected_logits(tokens, path)` are those after the committed tokens and a drafted path.

    The prompts are batched and read in chunks. The bias leaves four tokens, so drafts are both accepted and rejected.
    """
    options = {"nodes": CHOICES, "min_gain": 0.0}
    made = decoder("opt-tree", target, draft, options, prefill_chunk=7, **settings)
    expander, seen = drafter_of(made).expander, []
    expand = expander.expand

    def recording(frontiers, choices):
        guesses = expand(frontiers, choices)
        seen.extend((list(h.tokens), node.path, guesses.get(node)) for h, own in frontiers.items() for node in own)
        return guesses

    expander.expand = recording
    outputs = run(made, prompts, max_tokens=7, logit_bias=LETTERS)
    assert_nothing_held(made)
    assert 0 < total(outputs, "accepted") < total(outputs, "drafted")

    bias = torch.zeros(made.checkpoint.vocab_size).index_fill(0, torch.tensor(list(LETTERS)), 50)
    assert max(len(path) for _, path, guesses in seen if guesses) >= deepest
    for tokens, path, guesses in seen:
        with torch.no_grad():
            logits = expected_logits(tokens, path)
        if logits is None:
            assert not guesses
            continue
        expected = (logits + bias).log_softmax(0)
        assert guesses and torch.tensor(list(guesses.values())).log().tolist() == pytest.approx(
            expected[list(guesses)].tolist(), abs=2e-3
        )
        assert next(iter(guesses)) == expected.argmax()


def randomized(module, seed=1):
    """With weights large enough for every input to matter, and gains that are not all 1."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        weight.data = (weight.ndim == 1) + 0.15 * torch.randn(weight.shape, generator=generator)
    return module.eval()


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
