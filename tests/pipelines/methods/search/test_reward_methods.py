"""The mechanism of each search that uses a scorer, and of Power-SMC."""

import itertools
import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider import LLM, InputError
from outrider.platform.prompts import Prompt
from tests.support.decoders import PROMPTS, decoder, params, replies, run, total
from tests.support.rewards import share_of_a
from tests.support.search import END, REWARDS, STEPS, A, B, assert_nothing_held, guided

ENDS = {"logit_bias": STEPS | {END: 47.0}, "ignore_eos": False}


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(("threshold", "generator"), [(0, {"seed": 1}), (1.01, {})], ids=["drafter", "target"])
def test_rsd_at_its_extremes_is_one_model_alone(tiny, threshold, generator, ahead):
    outputs = run(guided("rsd", tiny(), tiny(seed=1), threshold=threshold, ahead=ahead, step_tokens=5), **ENDS)
    assert replies(outputs) == replies(run(decoder("plain", tiny(**generator)), **ENDS))
    assert total(outputs, "steps") > 3 and bool(total(outputs, "target_tokens")) == (not generator)
    assert total(outputs, "kept_draft_tokens") == (sum(len(o.token_ids) for o in outputs) if generator else 0)


def test_rsd_follows_its_thresholds_and_streams_only_what_it_keeps(tiny):
    made = guided("rsd", tiny(), tiny(seed=1), threshold=[0, 2, 0], step_tokens=4, separator="never")
    pieces = [piece.token_ids for _, piece in made.stream([(PROMPTS[0], params(max_tokens=16))])]
    text = list(PROMPTS[0])
    for piece, generator in zip(pieces, [tiny(seed=1), tiny(), tiny(seed=1), tiny(seed=1)], strict=True):
        assert piece == run(decoder("plain", generator), [text], max_tokens=4)[0].token_ids
        text += piece


def test_drafting_ahead_changes_only_the_cost(tiny):
    sampling, models = {"logit_bias": STEPS, "temperature": 2, "max_tokens": 40}, (tiny(), tiny(seed=1))
    waiting = run(guided("rsd", *models, "last_line_starts_with_a", ahead=False), **sampling)
    ahead = run(made := guided("rsd", *models, "last_line_starts_with_a", ahead=True), **sampling)
    assert replies(ahead) == replies(waiting) and 0 < total(ahead, "kept_draft_tokens") < 120
    assert total(ahead, "draft_tokens") > total(waiting, "draft_tokens")
    assert_nothing_held(made)


def test_rsd_hands_over_when_the_drafter_reaches_its_max_model_len(tiny):
    made = guided("rsd", tiny(), tiny(seed=1, max_position_embeddings=16), threshold=0)
    long, short = run(made, PROMPTS[::2])
    assert [(len(o.token_ids), o.stats.kept_draft_tokens) for o in (long, short)] == [(24, 0), (24, 5)]


@pytest.fixture(scope="module")
def foreign(tiny, tmp_path_factory):
    """A drafter with its ids in another order, and another chat template."""
    folder = Path(shutil.copytree(tiny(seed=1), tmp_path_factory.mktemp("foreign") / "model"))
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] = {token: 255 - id for token, id in saved["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    (folder / "chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    return str(folder)


@pytest.mark.parametrize("threshold", [0.5, 2])
def test_rsd_passes_text_between_tokenizers_and_the_bare_question_to_the_scorer(tiny, foreign, threshold):
    sampling = params(grammar=r"start: /([a-f]{3}\n){3}/", ignore_eos=False)
    made = guided("rsd", tiny(), foreign, "knows_the_question", threshold=threshold, speculation="auto")
    [output] = made.outputs([made.make_job(Prompt(0, "", text="Why?"), sampling)])
    assert (output.text, output.token_ids[-1]) == (made.tokenizer.decode(output.token_ids), END)
    assert isinstance(next(made.results([([A], params(logit_bias={A: 1.0}))])), InputError)
    alone = decoder("plain", foreign if threshold < 1 else tiny())
    assert output.text == alone.outputs([alone.make_job(Prompt(0, "", text="Why?"), sampling)])[0].text


@pytest.mark.parametrize("threshold", [0, 2, [0, 2] * 4, [2, 0] * 4], ids=str)
def test_two_tokenizers_keep_characters_whole_and_find_a_stop_across_steps(tiny, foreign, threshold):
    made = guided("rsd", tiny(), foreign, threshold=threshold, step_tokens=4)
    for stop, text in ((["never"], "日本語\nQ: no"), (["\nQ:"], "日本語")):
        [output] = run(made, [[A]], grammar=r'start: "日本語\nQ: no"', stop=stop, ignore_eos=False)
        assert (output.text, output.finish_reason) == (text, "stop")


def test_rsd_on_actors_overlaps_and_gives_the_same_reply(embedded_ray, tiny):
    sampling, options = (
        params(logit_bias=STEPS, temperature=2, max_tokens=40),
        {"separator": "\n", "speculation": "plain"},
    )
    [local] = guided("rsd", tiny(), tiny(seed=1), "last_line_starts_with_a").outputs([(PROMPTS[0], sampling)])
    settings = {"draft": tiny(seed=1), "reward": f"{REWARDS}:slow", "placement": "ray", "devices": 3}
    with LLM(tiny(), method="rsd", options=options, **settings) as llm:
        [remote] = llm.generate([PROMPTS[0]], sampling)
        assert llm._decoder.num_devices == 3
    assert remote.token_ids == local.token_ids and remote.stats.draft_tokens > local.stats.draft_tokens


@pytest.mark.parametrize("temperature", [0, 1])
def test_best_of_one_is_plain_sampling(tiny, temperature):
    outputs = run(guided("best-of-n", tiny(), n=1), temperature=temperature, n=2)
    assert replies(outputs) == replies(run(decoder("plain", tiny()), temperature=temperature, n=2))


@pytest.mark.parametrize(
    ("method", "few", "many"),
    [
        ("best-of-n", {"n": 1}, {"n": 16}),
        ("reward-beam", {"beams": 1, "branches": 1}, {"step_tokens": 4}),
        ("cards", {"max_tries": 1}, {"entropy": 0.5, "goal": 0.8}),
        ("reward-smc", {"particles": 1}, {"block": 4, "strength": 40}),
    ],
)
def test_more_search_finds_more_reward(tiny, method, few, many):
    sampling = {"logit_bias": STEPS, "temperature": 3, "max_tokens": 16, "n": 2}
    least, most = (
        np.mean([share_of_a("", output.text, None) for output in run(guided(method, tiny(), **options), **sampling)])
        for options in (few, many)
    )
    assert most > least + 0.15


def test_cards_cuts_its_segments_before_uncertain_tokens(tiny):
    made = guided("cards", tiny(), max_tries=1, entropy=4.8)
    pieces = [piece.token_ids for _, piece in made.stream([(PROMPTS[0], params(temperature=1))])]
    reply = [id for piece in pieces for id in piece]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny())(torch.tensor([PROMPTS[0] + reply])).logits[0, -25:-1]
    uncertain = [
        at for at, entropy in enumerate(torch.distributions.Categorical(logits=logits).entropy()) if entropy >= 4.8
    ]
    assert 2 < len(pieces) < 22
    assert list(itertools.accumulate(map(len, pieces[:-1]))) == [at for at in uncertain if at]


@pytest.mark.parametrize(("votes", "answer"), [("equal", "1"), ("reward", "2")])
def test_self_consistency_votes_on_answers_not_on_texts(tiny, votes, answer):
    sampling = {
        "grammar": 'start: /[bc]{4} 1/ | /[de]{4} 1/ | "a" /[bc]{3} 2/',
        "temperature": 1000,
        "ignore_eos": False,
    }
    outputs = run(guided("self-consistency", tiny(), n=24, votes=votes), **sampling)
    assert [output.text[-1] for output in outputs] == [answer] * 3
    assert bool(total(outputs, "reward_calls")) == (votes == "reward")


def enumerated(model, prompt, length, temperature=1.0):
    """Every reply in a, b and the end token, with its log-probability."""
    network, alphabet, found = AutoModelForCausalLM.from_pretrained(model), [A, B, END], {}
    for reply in itertools.product(alphabet, repeat=length):
        reply = reply[: reply.index(END) + 1] if END in reply else reply
        with torch.no_grad():
            rows = network(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1, alphabet] / temperature
        found[reply] = sum(float(row[alphabet.index(id)]) for row, id in zip(rows.log_softmax(-1), reply, strict=True))
    return found


def chi_square(outputs, logs):
    """Pearson's statistic over its degrees of freedom, with the rare replies pooled."""
    counts, whole = Counter(tuple(output.token_ids) for output in outputs), sum(map(math.exp, logs.values()))
    cells = [(counts[reply], len(outputs) * math.exp(log) / whole) for reply, log in logs.items()]
    cells = [cell for cell in cells if cell[1] >= 5] + [np.sum([cell for cell in cells if cell[1] < 5], 0) + 1e-9]
    return sum((seen - expected) ** 2 / max(expected, 2) for seen, expected in cells) / (len(cells) - 1)


TOY = {"logit_bias": dict.fromkeys([A, B, END], 60.0), "ignore_eos": False, "max_tokens": 3, "n": 200}


@pytest.mark.parametrize("options", [{"resample_below": 1}, {"ramp": 2, "resample_below": 1}], ids=str)
@pytest.mark.slow
def test_power_smc_samples_the_sequence_power(tiny, options):
    outputs = run(guided("power-smc", tiny(), particles=24, block=1, alpha=2, **options), [[7]], **TOY)
    assert total([output for output in outputs if "resamplings" in output.stats], "resamplings")
    assert chi_square(outputs, {reply: 2 * log for reply, log in enumerated(tiny(), [7], 3).items()}) < 3
    assert chi_square(outputs, enumerated(tiny(), [7], 3, temperature=0.5)) > 6  # which is what it proposes from


@pytest.mark.slow
def test_reward_smc_samples_the_tilted_distribution(tiny):
    made = guided("reward-smc", tiny(), particles=24, block=1, strength=2, resample_below=1)
    outputs, logs = run(made, [[7]], **TOY, temperature=2), enumerated(tiny(), [7], 3, temperature=2)
    tilted = {reply: log + 2 * share_of_a("", made.tokenizer.decode(reply), None) for reply, log in logs.items()}
    assert chi_square(outputs, tilted) < 3 and chi_square(outputs, logs) > 6
