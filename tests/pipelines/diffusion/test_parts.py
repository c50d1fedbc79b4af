"""Each paper's parts against values worked by hand, and all the parts in random combinations."""

import dataclasses
import itertools
import math
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.automaton import TokenAutomaton
from outrider.pipelines.diffusion.canvas import DecodeWindow
from outrider.pipelines.diffusion.parts import PARTS, BranchOutput
from outrider.pipelines.diffusion.rounds import resample_proposals
from outrider.pipelines.registry.method import find_method
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import OutputSpec, SamplingMetadata, Segment
from outrider.tuning.sweep.space import default_params, search_space
from tests.support.decoders import assert_nothing_held, decoder, params, replies, run, total, worker_of
from tests.support.denoisers import MASK_ID, random_filter
from tests.support.diffusion import (
    END,
    FAMILIES,
    LOW_THRESHOLD,
    NEWLINE,
    PROMPTS,
    A,
    B,
    computed_rows,
    make_canvas,
    make_part,
    make_proposals,
    model,
    on_devices,
    open_blocks,
)

model = model


def kept(commit, picture, probabilities, ids=None):
    """Places in the reply."""
    own = make_proposals(on := make_canvas(picture), probabilities, ids)
    return (own.positions[commit(on, own, own.probability)] - 2).tolist()


@pytest.mark.parametrize("rule", ["threshold", "anchored", "redundancy"])
@pytest.mark.parametrize(("curve", "threshold"), [("linear", 0.6), ("cosine", 0.6414), ("exponential", 0.4471)])
def test_a_threshold_moves_as_the_masks_fill(rule, curve, threshold):
    commit = make_part("commit", rule, threshold=0.7, final_threshold=0.3, threshold_curve=curve)
    assert kept(commit, "________", [0.701, 0.699]) == [0]
    assert kept(commit, "aa______", [threshold + 0.001, threshold - 0.001]) == [2]
    assert kept(make_part("commit", rule, threshold=0.7, threshold_curve=curve), "aa______", [0.701, 0.699]) == [2]


@pytest.mark.parametrize("method", ["fast-dllm", "lopa", "d2f"])
def test_a_sweep_starts_from_a_fixed_threshold_and_tries_moving_ones(model, method):
    space = search_space([find_method(method)], {})
    assert default_params(method, space)[f"{method}.final_threshold"] is None
    assert len(space[method]["threshold_curve"].choices) == 3
    rounds = [
        total(run(decoder(method, model("sdar"), options={"threshold": 0.2} | own), PROMPTS), "target_passes")
        for own in ({}, {"final_threshold": 0})
    ]
    assert len(space[method]["final_threshold"].choices) > 2 and rounds[1] < rounds[0]


def test_localleap_relaxes_the_threshold_around_anchors_alone():
    commit = make_part("commit", "anchored", radius=2)
    assert kept(commit, "___a___", [0.8, 0.7, 0.95, 0.8, 0.8, 0.8]) == [0, 2, 4]
    assert kept(commit, "___", [0.89, 0.89, 0.89]) == []


@pytest.mark.parametrize(
    ("picture", "probabilities", "ids", "expected"),
    [
        ("_____", [0.1, 0.88, 0.7, 0.88, 0.1], None, [1, 2, 3]),
        ("_a__", [0.88, 0.75, 0.1], None, [0, 2]),
        ("a_aa_", [0.88, 0.88], None, []),  # two of each three are decoded
        ("___", [0.88, 0.88], None, []),  # the third mask is in the next block
        ("___", [0.3, 0.85, 0.3], [A, A, A], [1]),
        ("___", [0.3, 0.85, 0.3], [A, B, A], []),
        ("_a_", [0.3, 0.85], [A, A], []),
        ("___", [0.7, 1, 0.75], None, [1]),  # what passes the threshold lifts no mean
    ],
)
def test_r2s_clusters(picture, probabilities, ids, expected):
    assert kept(make_part("commit", "redundancy"), picture, probabilities, ids) == expected


def test_r2_commits_a_token_that_has_held():
    commit, rounds = make_part("commit", "redundancy"), [[A, 1, 2, A], [A, 1, 2, B], [A, 1, 2, B], [A, 1, 2, B]]
    assert [kept(commit, "____", [0.85, 0.1, 0.1, 0.85], ids) for ids in rounds] == [[], [], [0], [0, 3]]


@pytest.mark.parametrize(("pace", "progress"), [("ascending", 7 / 8), ("even", 3 / 7)])
def test_eoser_weighs_the_end_token_by_progress(pace, progress):
    confidence, on = make_part("confidence", "eoser", end_weight=0.4, pace=pace), make_canvas("aaa_____")
    assert confidence(on, make_proposals(on, [0.5, 0.5], [END, A])) == pytest.approx([0.2 + 0.3 * progress, 0.5])


def test_ass_doubles_and_its_last_step_takes_the_rest(model):
    commit = make_part("commit", "ascending")
    counts = [len(kept(commit, "a" * done + "_" * (16 - done), [0.5] * (16 - done))) for done in (0, 1, 3, 7)]
    assert counts == [1, 2, 4, 9]
    assert total(run(decoder("eoser-ass", model()), PROMPTS[:1], max_tokens=64), "target_passes") == 6


def test_convolution_counts_the_text_on_both_sides():
    confidence, on = make_part("confidence", "convolved", kernel_size=5, kernel_scale=0.5), make_canvas("_a______")
    assert confidence(on, make_proposals(on, [0.5] * 4)) == pytest.approx(0.5 * np.tanh([1.5, 0.5, 0.5, 0]))


def test_bacds_threshold_is_the_blocks_mean_within_bounds():
    commit = make_part("commit", "bounded")
    assert kept(commit, "________", [0.7, 0.8, 0.1, 0.1]) == [1]
    assert kept(commit, "_a______", [0.79, 0.1, 0.1]) == []
    assert kept(commit, "_a______", [0.62, 0.1, 0.1]) == []  # and so the loop commits the best
    assert kept(commit, "aa______", [0.72, 0.70]) == [2]
    assert kept(commit, "aaaa____", [0.99, 0.91, 0.89, 0.1]) == [4, 5]
    assert kept(make_part("commit", "bounded"), "____", [0.59, 0.1]) == []


def test_tccf_turns_fine_after_the_block_that_ends_the_reasoning(model):
    blocks = make_part("blocks", "coarse-to-fine", 12, "block", model(), think_end="ab", fine_block_size=3)
    pictures = ["ab", "bbba", "abbb", "abbbbbb", "abbbbbbb", "bbbabbbb"]
    spans = [open_blocks(blocks.advance(make_canvas(picture.ljust(12, "_"))))[0] for picture in pictures]
    assert spans == [(0, 4), (4, 8), (4, 7), (7, 8), (8, 10), (8, 11)]


@pytest.mark.parametrize("family", ["sdar", "fast-dllm-v2"])
def test_tccfs_fine_blocks_attend_causally(model, family):
    options, bias = {"block_size": 4, "think_end": "a", "commit": "quota"}, {A: 3.0}
    fine = decoder("bacd-tccf", model(family), options=options)
    [reply] = [output.token_ids for output in run(fine, [[5, 9, 31, 7]], logit_bias=bias, max_tokens=40)]
    ids, first = [5, 9, 31, 7, *reply], 4 + (reply.index(A) // 4 + 1) * 4
    assert first < 30
    for at in range(first, len(ids)):
        rows = np.arange(at + 1, dtype=np.int32)
        mask = rows < np.where(rows < first, rows // 4 * 4 + 4, rows + 1)[:, None]
        output_spec = OutputSpec([at - (family != "sdar")], logits=True)
        [logits] = (
            worker_of(fine)
            .model.run([Segment([*ids[:at], MASK_ID], rows, rows, rows[:0], output_spec, mask)])[0]
            .logits
        )
        logits[A] += bias[A]
        assert logits[:MASK_ID].argmax() == ids[at]


@pytest.mark.parametrize(
    ("delimiters", "stop"), [({1: 0.4, 5: 0.6}, 6), ({1: 0.6, 5: 0.4}, 2), ({1: 0.2}, 4), ({8: 0.9}, 4)]
)
def test_adablock_ends_a_block_after_the_likeliest_delimiter(model, delimiters, stop):
    blocks, on = make_part("blocks", "delimited", 32, checkpoint=model()), make_canvas("_" * 32)
    ids = [NEWLINE if at in delimiters else A for at in range(9)]
    own = make_proposals(on, [delimiters.get(at, 0.99) for at in range(9)], ids)
    assert open_blocks(window := blocks.advance(on)) == [(0, 8)]
    assert (
        open_blocks(blocks.revise(window, on, own))
        == open_blocks(blocks.advance(make_canvas("a" + "_" * 31)))
        == [(0, stop)]
    )
    assert open_blocks(blocks.advance(make_canvas(("a" * stop).ljust(32, "_")))) == [(stop, stop + 8)]


@pytest.mark.parametrize(("slide", "stop"), [("constant", 5), ("greedy", 7)])
def test_dsbs_block_slides(slide, stop):
    blocks = make_part("blocks", "sliding", 10, slide=slide)
    assert open_blocks(blocks.advance(make_canvas("a_aa______"))) == [(1, stop)]
    assert open_blocks(blocks.advance(make_canvas("aaaaaaaa__"))) == [(8, 10)]


def test_dsbs_cache_follows_the_block_and_is_refreshed():
    parts = make_part("blocks", "sliding"), make_part("cache", "sliding", prefix_window=1)
    rows = [own for _, own, _ in computed_rows(*parts, ["", "_a", "aaa", "aaaa", "aaaa_a"])]
    assert rows == [(-2, 16), (-1, 4), (0, 7), (-2, 16), (3, 8)]


def test_window_diffusion_prunes_caches_and_computes():
    blocks = make_part("blocks", "windowed", active_masks=2, window_masks=6, phase_rounds=3)
    pictures = ["", "a", "a_a", "aaa", "aaaaaaaa"]
    assert list(computed_rows(blocks, make_part("cache", "phased", phase_rounds=3), pictures)) == [
        ((0, 2), (-2, 6), 6),
        ((1, 3), (0, 3), 6),
        ((1, 4), (0, 4), 6),
        ((3, 5), (-2, 9), 9),  # the phase is over
        ((8, 10), (-2, 14), 14),  # the window ran short
    ]


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize(
    ("method", "options"),
    [("dsb", LOW_THRESHOLD | {"prefix_window": 1}), ("window-diffusion", {"active_masks": 3, "window_masks": 9})],
)
def test_the_moving_caches_are_exact_with_one_layer_and_compute_less(model, family, method, options):
    name, shared = model(family, num_hidden_layers=1), {k: v for k, v in options.items() if k != "prefix_window"}
    cached, uncached = (
        run(decoder(method, name, options=own), PROMPTS) for own in (options, shared | {"cache": "none"})
    )
    assert replies(cached) == replies(uncached)
    assert total(cached, "positions") < 0.8 * total(uncached, "positions")


def test_cached_rows_after_a_sliding_block_stay_hidden_from_the_block_before(model):
    name, options = model("sdar", num_hidden_layers=1), {"block_size": 4, "commit": "quota"}
    cached, uncached = (
        run(decoder("dsb", name, options=options | {"cache": own}), PROMPTS) for own in ("dual", "none")
    )
    assert replies(cached) == replies(uncached)


def test_ete_opens_a_block_when_the_budget_is_spent_or_the_newest_is_full():
    blocks, pictures = make_part("blocks", "budgeted", block_rounds=2), ["", "a", "aa", "aaa_aaaa", "aaaaaaaaa"]
    windows = [open_blocks(blocks.advance(make_canvas(picture.ljust(16, "_")))) for picture in pictures]
    assert windows == [[(0, 4)], [(0, 4)], [(0, 4), (4, 8)], [(0, 4), (4, 8), (8, 12)], [(8, 12)]]


def test_ete_tries_uncertain_masks_and_keeps_the_largest_cascade():
    explore, on, window = (
        make_part("branching", "explore", branches=3),
        make_canvas("____"),
        DecodeWindow((range(2, 6),), 6),
    )
    assert not explore.fork(on, make_proposals(on, [0.8, 0.25, 0.8, 0.2]), window, None)
    branches = [on, *explore.fork(on, make_proposals(on, [0.6, 0.3, 0.02, 0.2]), window, None)]
    assert [np.flatnonzero(~each.masked[2:]).tolist() for each in branches] == [[], [3], [1]]

    def outcome(*seen):
        scores = [
            explore.branch_scorer(i, window, None)(own, make_proposals(own, seen[i])) for i, own in enumerate(branches)
        ]
        return pytest.approx(scores), explore.select(
            branches, [BranchOutput(None, each) for each in scores], window, None
        )

    assert outcome([1] * 4, [1, 0.95, 0.5], [1, 0.5, 0.5]) == ([0, 0.39, 0.3], 1)
    assert outcome([1] * 4, [0.5] * 3, [0.5] * 3) == ([0, -1, -1], 0)


def test_ccd_samples_its_candidates_from_their_mean_distribution():
    confidence, on = make_part("confidence", "coherent", tracked_masks=2, history=1), make_canvas("___")

    def resample(_, own):
        return resample_proposals(own, [SamplingMetadata()] * len(own.positions))

    def refined(*firsts):
        rows = np.array([[first, 1 - first] for first in firsts], np.float32)
        own = resample(on, make_proposals(on, firsts)._replace(probs=rows))
        own = confidence.refine(on, own, DecodeWindow((range(2, 5),), 5), resample)
        return own, confidence(on, own)

    own, ranks = refined(0.99, 0.9, 0.5)
    assert not make_part("commit", "low-entropy")(on, own, ranks).any()
    own, ranks = refined(0.21, 0.5, 0.999)  # the first alone was among the two most confident both times
    assert (own.tokens[0], own.probability[0], ranks.argmax()) == (0, pytest.approx(0.6), 0)
    assert ranks[0] == pytest.approx(0.6 * math.log(0.6) + 0.4 * math.log(0.4))
    assert [
        make_part("commit", "low-entropy", max_entropy=threshold)(on, own, ranks).sum() for threshold in (0.6, 0.7)
    ] == [0, 1]


@pytest.mark.parametrize("regex", ["(ab)+", "a*b?c{2}", "^[^a]+a$", "a{9}"])
def test_dingos_path_is_the_best_match_by_brute_force(regex):
    texts, end, mask, generator = ["a", "b", "ab", "cc", "d", "", "a"], 5, 6, np.random.default_rng(0)
    automaton = TokenAutomaton(regex, texts, {end})

    def matches(path):
        ordered = all(b == end for a, b in itertools.pairwise(path) if a == end)
        return ordered and re.fullmatch(regex, "".join(texts[token] for token in path))

    valid = [path for path in itertools.product(range(mask), repeat=4) if matches(path)]
    for given in [[mask] * 4, [mask, 1, mask, mask], [0, mask, mask, 3], [mask, mask, mask, end]] * 3:
        scores = {at: generator.normal(size=7).astype(np.float32) for at in range(3) if given[at] == mask}
        agreeing = [path for path in valid if all(old in (mask, new) for old, new in zip(given, path, strict=True))]
        best = max(agreeing, key=lambda path: sum(row[path[at]] for at, row in scores.items()), default=None)
        found = automaton.best_path(np.array(given), mask, scores)
        assert found is None if best is None else all(found[at] == best[at] for at in scores)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llada", {}),
        ("dream", {"branching": "lookahead", "cache": "dual"}),
        ("llada", {"early_stop": "prophet", "middle_gap": 0}),
        ("sdar", {"blocks": "pipelined"}),
    ],
    ids=str,
)
def test_dingos_replies_match(model, family, options):
    regex = r'\{"n": \d{2,4}, "s": "[a-z]+"\}'
    constrained = decoder("dingo", model(family), options=LOW_THRESHOLD | options | {"regex": regex})
    for output in run(constrained, [[5, 9, 31, 7], [7] * 8], ignore_eos=False):
        assert re.fullmatch(regex, output.text)
    with pytest.raises(InputError, match="No reply of 8 tokens matches"):
        run(constrained, [[7] * 4], max_tokens=8)


# For each method: a setting at which a random model exercises it, and another value for each option of its own parts.
CHANGES = {
    "localleap": (
        {"threshold": 0.08, "near_threshold": 0.03},
        {"threshold": 0.15, "near_threshold": 0.06, "radius": 1},
    ),
    "r2-dllm": (
        {"cluster_threshold": 0.1, "steady_threshold": 0.05},
        {"threshold": 0.08, "cluster_size": 2, "cluster_threshold": 0.06, "steady_rounds": 2, "steady_threshold": 1},
    ),
    "eoser-ass": ({}, {"end_weight": 1, "pace": "even"}),
    "conv-decoding": ({"kernel_size": 9}, {"kernel_size": 3, "kernel_scale": 0.1}),
    "bacd-tccf": (
        {"min_threshold": 0, "think_end": "a"},
        {"threshold": 0.05, "min_threshold": 0.6, "think_end": "</think>", "fine_block_size": 2},
    ),
    "adablock-dllm": (
        {"delimiter": "a", "delimiter_threshold": 0, "delimiter_window": 0.5},
        {"delimiter": "\n", "delimiter_threshold": 1, "delimiter_window": 0.1},
    ),
    "dsb": ({}, {"slide": "greedy", "prefix_window": 0}),
    "window-diffusion": (
        {"active_masks": 4, "window_masks": 12},
        {"active_masks": 2, "window_masks": 8, "phase_rounds": 2},
    ),
    "explore-then-exploit": (
        {"threshold": 0.08},
        {"block_rounds": 1, "branches": 2, "explore_below": 0, "explore_near": 0, "cascade_weight": 0, "threshold": 1},
    ),
    "dawn": (
        {"induced_threshold": 0.03, "independent_threshold": 0.08, "threshold": 0.15, "sink_threshold": 0.05},
        {"induced_threshold": 1, "independent_threshold": 1, "sink_threshold": 0, "edge_threshold": 1}
        | {"attention_layers": 1},
    ),
    "ccd": ({}, {"tracked_masks": 2, "history": 1, "max_entropy": 16}),
}


@pytest.mark.parametrize("method", CHANGES)
def test_every_option_changes_the_reply(model, method):
    def reply(options):
        sampling = {"logit_bias": {END if method == "eoser-ass" else A: 4.0}, "ignore_eos": method != "eoser-ass"}
        outputs = run(decoder(method, model(), options=options | {"block_size": 8}), PROMPTS, **sampling)
        return replies(outputs), total(outputs, "target_passes")

    (setting, changes), own = CHANGES[method], find_method(method).describe_options()
    shared = {*find_method("prophet").describe_options(), *find_method("fast-dllm").describe_options()}
    assert own.keys() - shared <= changes.keys()
    usual = reply(setting)
    assert [key for key, value in changes.items() if reply(setting | {key: value}) == usual] == []


@pytest.mark.parametrize(
    ("family", "method", "options", "message"),
    [
        ("sdar", "eoser-ass", {}, "blocks=whole needs full attention"),
        ("sdar", "dsb", {}, "cache=sliding needs full attention"),
        ("llada", "dsb", {"branching": "self-speculative"}, "with blocks=sliding"),
        ("llada", "window-diffusion", {"early_stop": "sched"}, "blocks=windowed cannot be combined with early_stop"),
        ("llada", "ccd", {"branching": "lookahead"}, "confidence=coherent cannot be combined with branching"),
        ("llada", "ccd", {"confidence": "margin"}, "commit=low-entropy cannot be combined with confidence=margin"),
        ("llada", "adablock-dllm", {"delimiter": "ab"}, "must be one token"),
        ("llada", "bacd-tccf", {"think_end": ""}, "think_end is '', which .* has no tokens for"),
        ("llada", "apd", {}, "apd needs a draft model"),
        ("llada", "lopa", {"commit": "verified"}, "lopa needs a draft model"),
        ("llada", "apd", {"confidence": "coherent"}, "commit=verified cannot be combined with confidence=coherent"),
        ("sdar", "apd", {}, "blocks=leading needs full attention"),
        ("bert", "dawn", {}, "commit=dependent reads attention weights"),
        ("sdar", "dawn", {"blocks": "pipelined"}, "commit=dependent cannot be combined with blocks=pipelined"),
        ("llada", "learn2pd", {}, "commit=learned needs a filter"),
        ("llada", "dingo", {}, "needs a regular expression"),
        ("bert", "dingo", {"regex": "a"}, "has no reply for regex"),
        ("llada", "dingo", {"regex": "(a"}, "has no finite automaton"),
        ("llada", "dingo", {"regex": r"(a+)\1"}, "has no finite automaton"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, family, method, options, message):
    with pytest.raises(InputError, match=message):
        Decoder(DecoderConfig(model(family), method, options=options))


EVERY_PART = sorted((slot, name) for slot in PARTS for name in PARTS[slot])
VALUES = {  # small enough, or low enough, for a short reply from a random model to exercise the part
    **dict.fromkeys(["threshold", "near_threshold", "cluster_threshold", "min_threshold"], (0.05, 0.1, 0.3)),
    **dict.fromkeys(["sub_block_size", "fine_block_size", "active_masks", "phase_rounds", "block_rounds"], (1, 2, 3)),
    **dict.fromkeys(["branches", "window_masks", "prefix_window", "tracked_masks"], (1, 3, 5)),
    **dict.fromkeys(["max_lookahead", "recompute_window"], (1, 4, 100)),
    "mixture_weight": (0.5, 0.9),
    **dict.fromkeys(["delimiter", "think_end"], ("a",)),
    **dict.fromkeys(["sink_threshold", "edge_threshold", "induced_threshold", "independent_threshold"], (0.04, 0.08)),
    "final_threshold": (None, 0.02),
    "delimiter_threshold": (0,),
    "delimiter_window": (0, 0.5, 1),
    "middle_gap": (0, 5),
    "max_entropy": (0.5, 16),
    "regex": ("[a-z]+", "(a|[0-9]b)*.?"),
    "slide": ("constant", "greedy"),
    "spread": ("synchronous", "stale"),
    "sync": ("causal", "winner"),
    "full_window": (True, False),
}


def combination(generator, fixed, folder):
    options = {"block_size": generator.choice([1, 3, 4, 32])}
    for slot, kinds in sorted(PARTS.items()):
        options[slot] = fixed.get(slot) or generator.choice(sorted(kinds))
        own = [field.name for field in dataclasses.fields(kinds[options[slot]])]
        options |= {name: generator.choice(VALUES[name]) for name in own if name in VALUES}
    if options["commit"] == "learned":
        options["filter"] = random_filter(folder, options["block_size"])
    return options


@pytest.mark.parametrize(("slot", "name"), EVERY_PART)
def test_any_combination_is_refused_or_gives_a_whole_reply_of_its_own(model, tiny, slot, name, tmp_path):
    generator = random.Random(f"{slot} {name}")
    for _ in range(1000):
        family, options = generator.choice([*FAMILIES, "bert"]), combination(generator, {slot: name}, tmp_path)
        draft = tiny() if options["commit"] == "verified" else None
        try:
            spread, _ = on_devices(model(family), "lopa", options, 3, draft)
            break
        except InputError as error:
            assert re.search(r"\w+=[\w-]+|regex", str(error)), "it names what it refuses"
    else:
        pytest.fail("It combines with nothing.")
    prompts = [[*prompt, MASK_ID, 66, *[MASK_ID] * 5, 67] for prompt in PROMPTS] if family == "bert" else PROMPTS
    cuts = options["blocks"] == "truncated" and family != "bert"  # which needs end tokens to be predicted
    sampling = {"logit_bias": {A: 3.0} | ({END: 3.0} if cuts else {}), "ignore_eos": not cuts}
    jobs = [
        (prompt, params(seed=index, temperature=index / 4, max_tokens=[13, 2, 18][index], **sampling))
        for index, prompt in enumerate(prompts)
    ]
    single = decoder("lopa", model(family), draft, options)
    alone = [single.outputs([job])[0] for job in jobs]
    for output, (prompt, own) in zip(alone, jobs, strict=True):
        whole = len(output.token_ids) == (len(prompt) if family == "bert" else own.max_tokens)
        assert whole or (cuts and output.token_ids[-1] == END), options
        assert MASK_ID not in output.token_ids and output.stats.target_passes <= output.stats.filled, options
    assert replies(single.outputs(jobs)) == replies(alone) == replies(spread.outputs(jobs)), options
    assert_nothing_held(single)


def test_listing_the_methods_imports_no_torch():
    listing = (
        "from outrider.pipelines.registry.method import all_methods; [m.describe_options() for m in all_methods()]"
    )
    subprocess.run([sys.executable, "-c", f"import sys; {listing}; assert 'torch' not in sys.modules"], check=True)
