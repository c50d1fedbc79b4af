"""Attention weights against transformers', and DAWN against worked values and a literal loop."""

import numpy as np
import pytest
import torch

from outrider.pipelines.diffusion.canvas import RowAttention
from outrider.pipelines.diffusion.parts import BranchOutput
from outrider.platform.backends.torch.threads import one_torch_thread
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import OutputSpec, block_mask
from tests.support.decoders import decoder, replies, run, total
from tests.support.denoisers import MASK_ID, transformers_equivalent
from tests.support.diffusion import (
    PROMPTS,
    ReferenceDenoiser,
    make_canvas,
    make_part,
    make_proposals,
    model,
    on_devices,
)
from tests.support.model_operation import ODD, assert_close, chain, load, original, random_tokens

model = model
THRESHOLDS = {"threshold": 0.1, "induced_threshold": 0.05, "independent_threshold": 0.06}
GRAPH = {"sink_threshold": 0.05, "edge_threshold": 0.045, "attention_layers": 2}


def stock_attention(module, tokens, layers, mask=None):
    additive = (
        None if mask is None else torch.zeros(mask.shape).masked_fill(torch.tensor(~mask), -torch.inf)[None, None]
    )
    attentions = module(torch.tensor([tokens]), attention_mask=additive, output_attentions=True).attentions
    return torch.cat(attentions[-layers:]).mean((0, 1))


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize(("family", "shape"), [("llama", ODD), ("qwen3", {}), ("mistral", {"sliding_window": 5})])
def test_attention_weights_are_those_of_transformers(tiny, backend, family, shape):
    name, tokens = tiny(family, num_hidden_layers=3, **shape), random_tokens(40)
    ours, theirs = load(name, backend), original(name, attn_implementation="eager")
    mask = None if family == "mistral" else block_mask([8, 20, 40])
    [usual] = ours.run([chain(tokens, attention_mask=mask)])
    unasked, whole, tail = ours.run(
        [
            chain(tokens[:3], slots=range(50, 53)),
            chain(
                tokens,
                slots=range(100, 140),
                attention_mask=mask,
                output_spec=OutputSpec(range(40), logits=True, attention_layers=2),
            ),
            chain(
                tokens,
                20,
                attention_mask=None if mask is None else mask[20:],
                output_spec=OutputSpec(attention_layers=3),
            ),
        ]
    )
    assert_close(whole.attention_weights, stock_attention(theirs, tokens, 2, mask), 1e-5)
    assert_close(tail.attention_weights, stock_attention(theirs, tokens, 3, mask)[20:], 1e-5)
    assert_close(whole.logits, usual.logits, 0 if backend == "c" else 1e-4)
    assert unasked.attention_weights is None


def test_what_cannot_report_attention_says_so(tiny, model):
    for name in (tiny("gpt2"), model("bert")):
        with pytest.raises(InputError, match=r"\(transformers.* cannot report its attention weights"):
            load(name).run([chain([1, 2], output_spec=OutputSpec(attention_layers=1))])
    with pytest.raises(InputError, match="the last stage has 1"):
        run(decoder("dawn", model(), pipeline_parallel=2), PROMPTS[:1])


@pytest.mark.parametrize(
    ("probabilities", "edges", "expected"),
    [
        ([0.95, 0.72, 0.72, 0.1, 0.1], [(1, 0)], [1]),  # it depends on confident text
        ([0.85, 0.72, 0.72, 0.1, 0.1], [(1, 0)], []),
        ([0.95, 0.72, 0.72, 0.1, 0.1], [(0, 1)], []),
        ([0.95, 0.72, 0.72, 0.1, 0.1], [(1, 0), (2, 0), (3, 0)], []),  # that text is a sink
        ([0.1, 0.8, 0.85, 0.8, 0.8], [(1, 2), (2, 3), (3, 4)], [2, 4]),  # the best drops its neighbours both ways
        ([0.1, 0.8, 0.74, 0.1, 0.1], [(1, 1)], [1]),
        ([0.95, 0.95, 0.8, 0.1, 0.1], [(2, 1)], [1, 2]),
        ([0.95, 0.95, 0.8, 0.1, 0.1], [(2, 1), (1, 0)], [1]),  # it depends on a mask that is both confident and induced
    ],
)
def test_dawns_three_sets(model, probabilities, edges, expected):
    commit, weights = make_part("commit", "dependent", 5, checkpoint=model(), sink_threshold=0.04), np.zeros((7, 7))
    for row, column in edges:
        weights[2 + row, 2 + column] = 0.1
    commit.observe(
        BranchOutput(seen := make_proposals(make_canvas("_____"), probabilities), None, RowAttention(0, weights))
    )
    own = seen.masked_in(on := make_canvas("a____"), range(7))
    assert (own.positions[commit(on, own, own.probability)] - 2).tolist() == expected


@one_torch_thread()
def literal_dawn(literal, stock):
    ids = literal.canvas
    while None in ids:
        (p, best), block = literal.probs(ids).max(1), literal.block(ids.index(None))
        masks, everything = literal.masks(ids, [block]), np.ones((len(ids), len(ids)), bool)
        weights = stock_attention(stock, [MASK_ID if id is None else id for id in ids], 2, everything)
        weights[:, weights.mean(0) > GRAPH["sink_threshold"]] = 0
        depends = weights.fill_diagonal_(0) >= GRAPH["edge_threshold"]
        seen = range(literal.spec.shifted, len(ids))
        anchors = [at for at in seen if ids[at] is not None and p[at] >= THRESHOLDS["threshold"]]
        a = {at for at in masks if p[at] >= THRESHOLDS["threshold"]}
        b = {at for at in masks if p[at] >= THRESHOLDS["induced_threshold"] and depends[at, anchors].any()}
        c = set()
        for at in sorted(set(masks) - a - b, key=lambda at: -p[at]):
            related = any(depends[at, other] for other in a & b | c) or any(depends[other, at] for other in c)
            if p[at] >= THRESHOLDS["independent_threshold"] and not related:
                c.add(at)
        chosen = a | b | c or {max(masks, key=lambda at: p[at])}
        ids = [int(best[at]) if at in chosen else id for at, id in enumerate(ids)]
    return ids[literal.start :]


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_dawn_is_the_literal_loop_over_the_attention_of_transformers(model, family, tmp_path):
    stock = original(transformers_equivalent(tmp_path, family), attn_implementation="eager")
    expected = [literal_dawn(ReferenceDenoiser(model(family), prompt), stock) for prompt in PROMPTS]
    for backend in ("c", "torch"):
        made = decoder("dawn", model(family), options=THRESHOLDS | GRAPH | {"block_size": 4}, backend=backend)
        assert [output.token_ids for output in run(made, PROMPTS)] == expected


def test_the_graph_holds_when_only_the_block_is_computed(model):
    """With one layer the cache is exact. With no sinks and no anchors, nothing else depends on the other rows."""
    options = THRESHOLDS | {"block_size": 8, "sink_threshold": 1, "induced_threshold": 1, "edge_threshold": 0.03}
    cached, uncached, unrelated = (
        run(decoder("dawn", model(num_hidden_layers=1), options=options | own), PROMPTS)
        for own in ({"cache": "dual"}, {}, {"edge_threshold": 1})
    )
    assert replies(cached) == replies(uncached) != replies(unrelated)
    assert total(cached, "positions") < total(uncached, "positions")


def test_branches_on_several_devices_bring_their_attention_back(model):
    options = THRESHOLDS | GRAPH | {"block_size": 8, "branching": "lookahead", "cache": "dual"}
    one, three = (run(on_devices(model(), "dawn", options, count)[0], PROMPTS) for count in (1, 3))
    assert replies(one) == replies(three)
