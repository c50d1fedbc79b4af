"""The tasks, their oracle, and the decoding results that are known in closed form."""

import json
import math
import random
from itertools import permutations
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outrider import LLM, SamplingParams
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import OutputSpec, Segment, block_mask
from outrider.platform.tasks import IDS, LETTERS, SYMBOLS, TASKS, ListedAnswers, answers_to, make_prompt, solves
from outrider.tuning.denoiser.oracle import write_oracle

SAMPLES = 150


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """oracle(canvas) is an oracle's folder. A canvas of just the answer's length has no end tokens to commit."""
    root = tmp_path_factory.mktemp("oracles")
    return lambda canvas=16: str(path) if (path := root / str(canvas)).exists() else write_oracle(path, canvas)


def posed(task, n):
    return " ".join([task, *["z"] * (task == "replace-random"), *LETTERS[:n], "="])


def decode(folder, prompts, temperature=0.0, **options):
    with LLM(folder, method="fast-dllm", options={"cache": "none"} | options, threads=1) as llm:
        params = [SamplingParams(max_tokens=16, temperature=temperature, seed=seed) for seed in range(len(prompts))]
        return llm.generate(prompts, params)


def accuracy(folder, prompt, k, temperature):
    prompts = [prompt] * (SAMPLES if temperature else 1)
    outputs = decode(folder, prompts, temperature, commit="quota", tokens_per_round=k, confidence="leftmost")
    return fmean(solves(prompt, output.text) for output in outputs)


@pytest.mark.parametrize(
    ("prompt", "right", "wrong"),
    [
        ("copy b a =", "b a", "a b"),
        ("reverse a b c =", "c b a", "c b"),
        ("sort c a c b =", " a b  c c\n", "a b c"),
        ("shuffle a b b =", "b a b", "a a b"),
        ("insert 2 x a b =", "a b x", "a x b"),
        ("remove 0 a b =", "b", "a"),
        ("replace 1 x a b =", "a x", "x b"),
        ("insert-random x a b =", "x a b", "b x a"),
        ("remove-random a b c =", "a c", "c a"),
        ("replace-random x a b =", "x b", "x x"),
        ("latin a b c d =", "a b c d b c d a c d a b d a b c", "a b c d " * 4),
        ("sudoku 1 2" + " _" * 14 + " =", "1 2 3 4 3 4 1 2 2 1 4 3 4 3 2 1", "1 2 3 4 2 3 4 1 3 4 1 2 4 1 2 3"),
    ],
)
def test_answers_are_checked(prompt, right, wrong):
    assert solves(prompt, right) and not solves(prompt, wrong) and not solves(prompt, right + " a")


@given(
    st.sampled_from(list(TASKS)), st.lists(st.sampled_from([*SYMBOLS, "-1", "²"]) | st.text(), max_size=17), st.text()
)
def test_any_text_can_be_checked(task, words, reply):
    assert solves(" ".join([task, *words, "="]), reply) in (True, False)
    assert not solves(reply, reply) and not solves(f"{task} =", "")


@pytest.mark.parametrize("task", TASKS)
def test_made_prompts_have_answers_in_the_vocabulary(task):
    rng = random.Random(0)
    for size in (4, 12):
        answer = answers_to(prompt := make_prompt(task, rng, size)).sample(rng)
        assert solves(prompt, " ".join(answer)) and {*prompt.split(), *answer} <= IDS.keys()
    assert len(IDS) == len(SYMBOLS) <= 64


def test_puzzles_are_counted_and_shuffles_agree_with_their_enumeration():
    assert len(answers_to("latin a b c d =").outputs) == 576
    assert len(answers_to("sudoku" + " _" * 16 + " =").outputs) == 288
    shuffles, listed = answers_to("shuffle a b b c ="), ListedAnswers(permutations("abbc"))
    for known in ({}, {1: "b"}, {0: "a", 3: "b"}, {0: "a", 1: "a"}, {0: "z"}, {4: "a"}, {2: "<end>"}, {5: "<end>"}):
        assert shuffles.marginals(known, 6) == listed.marginals(known, 6)


def load(folder):
    checkpoint = Checkpoint(folder)
    return load_model(checkpoint, plan_model(checkpoint, DecoderConfig(model=folder, threads=1), "target"))


def probs(model, text, ends=None, context=()):
    """The probabilities of each row, by word. The text follows the context's slots, in slots from 20."""
    tokens, start = [IDS[word] for word in text.split()], len(context)
    rows, mask = range(len(tokens)), block_mask(ends or [len(tokens)])
    slots = np.arange(20, 20 + len(tokens), dtype=np.int32)
    spec = OutputSpec(rows, logits=True)
    [readout] = model.run([Segment(tokens, range(start, start + len(tokens)), slots, np.int32(context), spec, mask)])
    assert readout.logits.isfinite().all()
    return [{SYMBOLS[id]: round(p, 3) for id, p in enumerate(row) if p > 1e-6} for row in readout.logits.exp().tolist()]


def test_a_row_knows_only_what_it_sees(oracle):
    model, text = load(oracle()), "shuffle a b c = <mask> <mask> c <mask>"
    assert probs(model, text)[5:] == [{"a": 0.5, "b": 0.5}] * 2 + [{"c": 1}, {"<end>": 1}]
    assert probs(model, text, ends=[5, 7, 9])[5] == dict.fromkeys("abc", 0.333)


@pytest.mark.parametrize("text", ["shuffle a b c = a a <mask>", "a b <mask>", "copy <mask> = = <mask>"])
def test_with_no_answer_the_oracle_is_uniform(oracle, text):
    assert len(probs(load(oracle()), text)[-1]) == len(SYMBOLS)


def test_a_cache_moves_to_other_slots_of_another_oracle(oracle):
    first, second = load(oracle()), load(oracle())
    probs(first, "reverse a b =")
    entries = first.export_kv(np.arange(20, 24, dtype=np.int32))
    probs(first, "copy c d =")
    second.import_kv(np.int32([7, 3, 9, 1]), entries)
    assert probs(second, "<mask> <mask>", context=[7, 3, 9, 1]) == [{"b": 1}, {"a": 1}]


def test_hidden_states_are_refused(oracle):
    with pytest.raises(InputError, match="no hidden states"):
        load(oracle()).run([Segment([3], [0], np.int32([0]), np.int32([]), OutputSpec([0], hidden_states=True))])


def test_its_folder_replaces_no_other_model(tiny):
    with pytest.raises(InputError, match="another model"):
        write_oracle(Path(tiny()))


@pytest.mark.parametrize("options", [{}, {"attention": "block"}])
def test_plain_decoding_solves_every_task(oracle, options):
    rows = [json.loads(line) for line in Path(oracle(), "prompts.jsonl").read_text().splitlines()[: len(TASKS)]]
    with LLM(oracle(), method="plain", options=options, threads=1) as llm:
        outputs = llm.generate([row["prompt"] for row in rows], SamplingParams(max_tokens=16, temperature=1, seed=0))
    assert {row["category"] for row in rows} == TASKS.keys()
    for row, output in zip(rows, outputs, strict=True):
        assert solves(row["prompt"], output.text) and row.get("reference") in (None, output.text.strip())


@pytest.mark.parametrize(
    ("task", "n", "k", "expected"),
    [
        ("sort", 4, 4, 1),
        ("shuffle", 4, 2, 3 / 8),
        ("shuffle", 4, 4, 3 / 32),
        ("shuffle", 6, 3, 10 / 81),
        ("replace-random", 4, 2, 0.6562),
        ("replace-random", 4, 4, 0.4219),
        ("replace-random", 6, 6, 0.4019),
    ],
)
def test_sampling_k_a_round_has_the_closed_form_accuracy(oracle, task, n, k, expected):
    error = math.sqrt(expected * (1 - expected) / SAMPLES)
    assert accuracy(oracle(n), posed(task, n), k, temperature=1) == pytest.approx(expected, abs=3.5 * error)


@pytest.mark.parametrize(
    ("task", "k", "expected"),
    [("shuffle", 1, 1), ("shuffle", 2, 0), ("replace-random", 5, 1), ("replace-random", 2, 0), ("reverse", 6, 1)],
)
def test_greedy_k_a_round_is_always_right_or_always_wrong(oracle, task, k, expected):
    assert accuracy(oracle(6), posed(task, 6), k, temperature=0) == expected


def test_sampling_one_a_round_follows_the_target_distribution(oracle):
    outputs = decode(oracle(3), ["shuffle a b c ="] * SAMPLES, 1, commit="quota", confidence="leftmost")
    counts = torch.tensor(
        [sum(output.text.split() == list(each) for output in outputs) for each in permutations("abc")]
    )
    assert counts.sum() == SAMPLES
    assert ((counts - SAMPLES / 6) ** 2 / (SAMPLES / 6)).sum() < 20.5  # chi-squared with 5 degrees, at 0.001


@pytest.mark.parametrize(
    ("task", "n", "rounds", "solved"),
    [
        ("copy", 6, 1, True),
        ("shuffle", 4, 4, True),
        ("shuffle", 9, 9, True),
        ("replace-random", 4, 4, True),
        ("replace-random", 9, 9, True),
        ("replace-random", 11, 1, False),
        ("replace-random", 12, 1, False),
    ],
)
def test_a_threshold_takes_the_known_rounds(oracle, task, n, rounds, solved):
    [output] = decode(oracle(n), [prompt := posed(task, n)], threshold=0.9)
    assert solves(prompt, output.text) == solved and output.stats.target_passes == rounds


@pytest.mark.parametrize("n", [4, 9, 11, 12])
def test_the_factor_rule_solves_a_random_replacement_in_three_rounds(oracle, n):
    [output] = decode(oracle(n), [prompt := posed("replace-random", n)], commit="factor")
    assert solves(prompt, output.text) and output.stats.target_passes <= 3


@pytest.mark.parametrize(("branches", "rounds"), [(1, 3), (2, 2)])
def test_looking_ahead_finds_the_position_that_settles_the_others(oracle, monkeypatch, branches, rounds):
    """The first word is a in 8 of 10 answers. The other four are one word, which is c in 6 of 10."""
    answers = ListedAnswers([first, *rest * 4] for first in "aaaab" for rest in "cccdd")
    monkeypatch.setattr("outrider.platform.backends.simulated.oracle._answers_to", lambda prompt: answers)
    options = {"branching": "lookahead", "branches": branches, "confidence": "probability", "threshold": 0.9}
    [output] = decode(oracle(5), ["copy a ="], **options)
    assert (output.text.split(), output.stats.target_passes) == (list("acccc"), rounds)
