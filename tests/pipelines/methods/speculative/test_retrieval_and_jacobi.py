"""Checks each drafter against a hand-worked case or an independent computation, since a wrong draft changes no text."""

import math
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from outrider.pipelines.methods.speculative.draft_model import ouroboros, staged_sd
from outrider.pipelines.methods.speculative.self_drafting import sjd
from outrider.pipelines.speculative.drafter import Sync
from outrider.pipelines.speculative.retrieval import ngram as ngrams
from outrider.pipelines.speculative.retrieval.corpus_index import write_index
from outrider.pipelines.speculative.retrieval.ngram import JacobiWindow, NgramPool
from outrider.pipelines.speculative.retrieval.token_recycling import TokenRecyclingOptions, likeliest_rank_paths
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.sampling.sampler import Sampler
from outrider.tuning.replay.simulation import is_replayable
from tests.support.decoders import (
    FEW_PROMPTS,
    FEW_TOKENS,
    assert_nothing_held,
    decoder,
    drafter_of,
    num_used_slots,
    params,
    replies,
    run,
    total,
    worker_of,
)
from tests.support.method_drafters import first_sync, make_drafter, occurrences, propose_after

TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=30)


def later(made, keep_length, tokens, **fields):
    """Drafts the next round of request 0."""
    return made.propose([Sync(0, keep_length, tokens, None, 99, 99, **fields)])[0]


def leaves(tree):
    return {path for row, path in enumerate(tree.paths()) if row not in tree.parents}


@pytest.fixture
def index(tiny, tmp_path):
    def write(*documents):
        write_index(tmp_path / "index", documents, Checkpoint(tiny()))
        return str(tmp_path / "index")

    return write


@given(TEXTS, st.integers(1, 10))
def test_prompt_lookup_can_keep_to_whole_copies(tokens, length):
    copies = [
        tokens[end : end + length]
        for size in (3, 2, 1)
        for end in range(size, len(tokens) - max(length, size + 1) + 1)
        if tokens[end - size : end] == tokens[-size:]
    ]
    assert (
        propose_after(make_drafter("prompt-lookup", draft_length=length, short_copies=False), tokens).tokens
        == [*copies, []][0]
    )


def test_token_recycling_has_the_published_template():
    paths = likeliest_rank_paths(TokenRecyclingOptions(nodes=80))
    assert Counter(map(len, paths)) == {1: 8, 2: 21, 3: 25, 4: 15, 5: 8, 6: 3}
    assert {(0, 7, 0), (0, 2, 1), (0, 0, 4, 0), (0, 0, 0, 1, 0, 0), (0, 0, 0, 0, 0, 1)} <= set(paths)


def test_sam_decoding_hands_short_matches_to_a_drafter_that_kept_learning():
    made = make_drafter("sam-decoding", draft_length=2, len_threshold=2)
    propose_after(made, [1, 2, 3, 4, 1])
    tree = later(made, 5, [2], top_logprobs={(4,): {8: -1.0, 9: -2.0}})
    assert (tree, tree.copied_rows) == (Tree.chain([3, 4]), {1, 2})
    assert later(made, 6, [4]) == Tree([8, 9], [0, 0])


def test_sam_decoding_takes_a_shorter_match_that_leaves_room_for_the_draft():
    tokens = [2, 3, 7, 8, 9, 1, 2, 3, 1, 2, 3]
    assert propose_after(make_drafter("sam-decoding", draft_length=3), tokens).tokens == [1, 2, 3]
    assert propose_after(make_drafter("sam-decoding", draft_length=4), tokens).tokens == [7, 8, 9, 1]


@pytest.mark.parametrize(("len_bias", "expected"), [(1, [7, 8]), (2, [9, 1, 2]), (9, [9, 1, 2])])
def test_sam_decoding_prefers_the_corpus_only_beyond_the_bias(index, len_bias, expected):
    made = make_drafter("sam-decoding", corpus=index([1, 2, 3, 4, 7, 8], [5]), len_bias=len_bias, len_threshold=2)
    assert propose_after(made, [3, 4, 9, 1, 2, 3, 4]).tokens[:3] == expected


def test_sam_decoding_alone_sizes_a_copy_by_its_match_and_a_tree_by_counts(index):
    assert propose_after(make_drafter("sam-decoding", fallback="none", copy_factor=2), [1, 2, 3, 4, 1]).tokens == [2, 3]
    corpus = index([1, 2, 5, 0], [1, 2, 5, 7], [1, 2, 5, 8], [1, 2, 6], [1, 3, 4], [1, 3, 9])
    tree = propose_after(make_drafter("sam-decoding", fallback="none", copy_factor=3, corpus=corpus, len_bias=0), [1])
    assert tree.paths()[1:] == [(2,), (2, 5), (3,)]


def test_a_window_turns_its_columns_into_ngrams():
    window, pool = JacobiWindow([5], width=3, ngram=3), NgramPool(2)
    assert window.columns() == [(), (5,), (5, 5)]
    assert not list(window.advance(1, {(): 10, (5,): 11, (5, 5): 12}))
    assert window.columns() == [(10,), (5, 11), (5, 5, 12)]
    assert not list(window.advance(1, {(10,): 20}))
    found = list(window.advance(2, {(10,): 20, (5, 11): 21, (5, 5, 12): 22}))
    assert found == [(2, 10, 20), (5, 11, 21), (5, 12, 22)]
    assert window.columns() == [(20,), (11, 21), (11, 12, 22)]
    for ngram in [*found, (5, 11, 21), (5, 0, 0)]:
        pool.add(ngram)
    assert pool[5] == [(0, 0), (11, 21)]


def test_lookahead_learns_phrases_that_the_text_does_not_hold():
    """The target here counts upwards, so every n-gram that it samples is right."""
    made, tokens, accepted = make_drafter("lookahead", ngram=3, window=6, from_text=False), [12, 13, 14, 15, 0], 0
    tree = propose_after(made, tokens)
    while tokens[-1] < 20:
        sampled, path = {path: (tokens[-1], *path)[-1] + 1 for path in tree.paths()}, ()
        while path in sampled:
            path += (sampled[path],)
        tree, accepted = later(made, len(tokens), list(path), sampled_tokens=sampled), max(accepted, len(path) - 1)
        tokens += path
        phrases = made._states[made._histories[0]][1]._phrases
        assert all(found == [(token + 1, token + 2)] for token, found in phrases.items() if token > tokens[-1] + 2)
    assert accepted >= 2


def test_jacobi_takes_the_passes_of_the_fixed_point_iteration(tiny):
    folder, block, prompt = tiny(**FEW_TOKENS), 5, FEW_PROMPTS[2]
    model, tokens, passes = AutoModelForCausalLM.from_pretrained(folder), list(prompt), 0
    for size in (1, block, block, block, block):
        guesses, settled = tokens[-1:] * size, 0
        while settled < size:
            sampled = model(torch.tensor([tokens + guesses[:-1]])).logits[0, -size:].argmax(-1).tolist()
            settled = next((n + 1 for n in range(size) if sampled[n] != guesses[n]), size)
            guesses, passes = sampled, passes + 1
        tokens += guesses
    [output] = run(decoder("jacobi", folder, options={"block": block}), [prompt], max_tokens=21)
    assert (output.token_ids, output.stats.target_passes) == (tokens[len(prompt) :], passes) and passes < 21


def test_sjd_samples_each_token_from_the_last_pass_at_its_position():
    made, sampler = make_drafter("sjd", window=3), Sampler(params(temperature=1), 0, 0, 1)
    assert made.propose([replace(first_sync([1, 2]), sampler=sampler)]) == [Tree.chain([2, 2, 2])]
    logprobs = {(): {2: 0.0}, (2,): {3: 0.0}, (2, 2): {4: math.log(0.6), 5: math.log(0.2)}, (2, 2, 2): {6: 0.0}}
    tree = later(made, 2, [2, 3], top_logprobs=logprobs)
    assert tree.tokens[0] in (4, 5) and tree.tokens[1:] == [6, 6]
    assert tree.proposal_probs == {1: pytest.approx({4: 0.75, 5: 0.25}), 2: {6: 1.0}}


@pytest.mark.parametrize("faulty", [False, True], ids=["sound", "unsampled draft"])
def test_sjd_keeps_the_targets_distribution(tiny, monkeypatch, faulty):
    """Pearson's test on the last three tokens, which are those that sampled draft tokens reach."""
    folder, prompt, samples = tiny(vocab_size=3, eos_token_id=None, initializer_range=0.1), [1, 0, 2], 300
    if faulty:
        monkeypatch.setattr(sjd, "sample_draft_token", lambda guesses, sampling: (next(iter(guesses)), guesses))
    texts = torch.tensor([prompt + list(reply) for reply in product(range(3), repeat=5)])
    logits = AutoModelForCausalLM.from_pretrained(folder)(texts).logits[:, 2:-1].detach()
    probs = logits.softmax(-1).gather(2, texts[:, 3:, None]).prod(1).view(9, 27).sum(0)
    made = decoder("sjd", folder)
    outputs = run(made, [prompt], max_tokens=5, temperature=1, n=samples)
    seen = Counter(tuple(output.token_ids[2:]) for output in outputs)
    counts = torch.tensor([seen[ending] for ending in product(range(3), repeat=3)])
    statistic = ((counts - samples * probs) ** 2 / (samples * probs)).sum()
    assert (statistic > 54.1) == faulty, statistic  # one chance in 1,000, with 26 degrees of freedom
    assert total(outputs, "accepted") > samples
    assert_nothing_held(made)


@pytest.mark.parametrize("changes", [{}, {"repetition_penalty": 1.5}])
def test_sjd_is_plain_decoding_when_greedy(tiny, changes):
    expected = replies(run(decoder("plain", tiny(**FEW_TOKENS)), FEW_PROMPTS, **changes))
    outputs = run(decoder("sjd", tiny(**FEW_TOKENS)), FEW_PROMPTS, **changes)
    assert replies(outputs) == expected and total(outputs, "accepted")


@given(TEXTS, st.integers(2, 4))
def test_anpd_drafts_the_commonest_successor_at_the_highest_order(tokens, order):
    made, text = make_drafter("anpd", ngram=order, draft_length=3), list(tokens)
    propose_after(made, tokens[:1])
    drafted = later(made, 1, tokens[1:]).tokens
    assert len(drafted) == (3 if tokens[-1] in tokens[:-1] else 0)
    for token in drafted:
        context = next(text[-n:] for n in range(order - 1, 0, -1) if occurrences(tokens[:-1], text[-n:]))
        assert occurrences(tokens, [*context, token]) == max(occurrences(tokens, [*context, t]) for t in range(3))
        text.append(token)


def test_an_ngram_model_forgets_the_stalest_context_and_the_rarest_successor(monkeypatch):
    monkeypatch.setattr(ngrams, "MAX_CONTEXTS", 2)
    monkeypatch.setattr(ngrams, "MAX_SUCCESSORS", 2)
    model = ngrams.NgramModel(2)
    model.add_text([1, 2, 1, 2, 1, 3, 1, 4], 0)
    assert model._counts == {(3,): {1: 1}, (1,): {2: 2, 4: 1}}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [([2], [3, 4]), ([4], []), ([3, 4], [5, 6]), ([6, 4], [7]), ([9, 4], []), ([8, 8], []), ([9, 5], [6, 4])],
)
def test_aggressive_decoding_copies_from_the_one_place_that_matches(reply, expected):
    prompt = [1, 2, 3, 4, 5, 6, 4, 7]
    made = make_drafter("aggressive-decoding", draft_length=2)
    assert propose_after(made, prompt + reply, prompt_length=len(prompt)).tokens == expected


def test_aded_spreads_its_search_by_the_corpus_and_follows_what_it_then_sees(index):
    corpus = index(*([n, 1, 2, 3, 4] for n in range(10, 17)), *([n, 1, 2, 5] for n in range(20, 23)))
    assert leaves(propose_after(make_drafter("aded", corpus=corpus), [1, 2])) == {(3, 4), (5,)}
    made = make_drafter("aded", corpus=corpus, nodes=2)
    assert propose_after(made, [1, 2]) == Tree.chain([3, 4])
    made.release(first_sync([1, 2, 6, 7] * 5, id=1), finished=True)
    assert propose_after(made, [1, 2], id=2) == Tree.chain([6, 7])
    other = replace(first_sync([1, 2], id=3), sampler=Sampler(params(cache_salt="other"), 0, 0, 0))
    assert made.propose([other]) == [Tree.chain([3, 4])]


@pytest.mark.parametrize(
    ("method", "options", "expander"),
    [("staged-sd", {}, staged_sd.TrigramStagedExpander), ("ouroboros", {"suffixes": 0}, ouroboros.PhraseExpander)],
)
def test_hints_save_the_draft_model_passes_and_change_no_draft(tiny, monkeypatch, method, options, expander):
    def measure():
        made, passes = decoder(method, tiny(**FEW_TOKENS), tiny(blur=0.1, **FEW_TOKENS), options, max_batch=1), []
        model = worker_of(made, "draft").model
        with monkeypatch.context() as patch:
            patch.setattr(model, "run", lambda segments, run=model.run: passes.append(1) or run(segments))
            outputs = run(made, FEW_PROMPTS, max_tokens=48)
        assert not num_used_slots(drafter_of(made))
        return [(output.stats.drafted, output.stats.accepted) for output in outputs], len(passes)

    drafts, passes = measure()
    monkeypatch.setattr(expander, "hints", lambda *_: [])
    expected, more = measure()
    assert drafts == expected and passes < 0.8 * more


def test_ouroboros_lengthens_a_draft_and_learns_from_the_targets_rejected_rows(tiny):
    model, prompt = worker_of(decoder("plain", tiny())).model, [200, 201, 202]
    chain = tuple(propose_after(make_drafter("speculative", model), prompt).tokens)
    made = make_drafter("ouroboros", model, ngram=3, guesses=8)
    made.release(first_sync([chain[-1], 50, 51], id=1), finished=True)
    tree = propose_after(made, prompt)
    assert (*chain, 50, 51) in leaves(tree)

    sampled = dict.fromkeys(tree.paths(), 99) | {chain[:1]: chain[1], chain[:2]: 70, chain: 60, (*chain, 50): 61}
    history = made.apply_sync(Sync(0, len(prompt), [99], None, 99, 99, sampled_tokens=sampled))
    pool = made.expander._pools[history]
    assert (chain[1], 70) in pool[chain[0]]
    assert (60, 61) in pool[chain[-1]] and (50, 51) not in pool[chain[-1]]


def test_only_methods_that_ignore_rejected_rows_are_replayed():
    def replays(method, **options):
        return is_replayable(DecoderConfig("model", method, options=options))

    assert all(map(replays, ["anpd", "aded", "aggressive-decoding", "staged-sd"]))
    assert not any(map(replays, ["lookahead", "jacobi", "sjd", "ouroboros", "sam-decoding"]))
    assert replays("sam-decoding", fallback="none") and replays("sam-decoding", fallback="model")
