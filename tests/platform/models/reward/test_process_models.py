"""Process reward models: each format against transformers, and the cache that they share."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.pipelines.workers.scorer_pool import check_scorer
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.models.reward.scorer import ScorerInput, ScorerSettings
from outrider.platform.profiling.flops import flops_per_token
from tests.support.reward_models import build_all, expected, scorer, variant

FORMATS = ["qwen-prm", "skywork", "rlhflow", "math-shepherd", "own", "own, not native"]
PROBLEM, STEPS = "What is 2 + 3 - 1?", ["First 2 + 3 = 5.", "Then 5 - 1\nis 4.", "So 4"]
BODY = 2 * (64 * 64 * 2 + 64 * 32 * 2 + 64 * 96 * 3)  # the weights in a tiny model's layers


@pytest.fixture(scope="module")
def prms(tiny, tmp_path_factory):
    return build_all(tiny, tmp_path_factory.mktemp("prms"))


def scorer_input(*steps, problem=PROBLEM, **others):
    return ScorerInput(problem, "\n\n".join(steps), **others)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("steps", [STEPS, [""]], ids=["three steps", "empty"])
def test_each_format_is_recognised_and_equals_transformers(prms, format, steps):
    wanted = expected(format, prms[format], PROBLEM, steps)
    assert len(set(wanted)) == len(steps)
    for backend in ("auto", "torch"):
        [score] = scorer(prms[format], backend=backend).score([scorer_input(*steps)])
        assert score.rewards == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_a_step_is_computed_once_in_a_batch_and_from_step_to_step(prms, format):
    made, candidates = (
        scorer(prms[format], prefill_chunk=50),
        [scorer_input(*STEPS[:2], last) for last in ("a", "bc", "a", "d")],
    )
    alone = []
    for candidate in candidates:
        alone += made.score([candidate])
        made.reset()
    together = made.score(candidates)
    made.reset()
    stepwise = [made.score([scorer_input(*STEPS[:count], *last)])[0] for count, last in ((1, ""), (2, ""), (2, "a"))]
    rounding = 1e-5 if format == "own, not native" else 0
    for found, single in zip([*together, stepwise[-1]], [*alone, alone[0]], strict=True):
        assert found.rewards == pytest.approx(single.rewards, abs=rounding, rel=0)
    assert sum(score.tokens for score in stepwise) == together[0].tokens == alone[0].tokens
    assert (together[2].tokens, together[2].flops) == (0, 0)
    assert 0 < together[1].tokens <= stepwise[-1].tokens + 1 < alone[0].tokens / 2


@pytest.mark.parametrize("format", FORMATS[:4])
def test_a_marker_in_the_text_is_no_step(prms, format):
    [score] = scorer(prms[format]).score([scorer_input("a <extra_0> ки\n+ b", "+", problem="x ки <extra_0>\n\ny")])
    assert len(score.rewards) == 2


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_a_small_cache_gives_the_same_rewards(prms, backend):
    """Slots are evicted and used again, batches outgrow the cache, and a step's end token is also plain text."""
    small = scorer(prms["own"], backend=backend, cache_tokens=40, prefill_chunk=7)
    fresh, rng = scorer(prms["own"], backend=backend), random.Random(0)
    for _ in range(15):
        batch = [
            ScorerInput(rng.choice(["p", "qq"]), "".join(rng.choices("ab\n\n", k=rng.randrange(14)))) for _ in range(9)
        ]
        for each, score in zip(batch, small.score(batch), strict=True):
            fresh.reset()
            assert score.rewards == pytest.approx(fresh.score([each])[0].rewards, abs=1e-5)
        assert small._allocator.num_free == 40


def test_tenants_share_no_prefix(prms):
    first, other, same = scorer(prms["own"]).score(
        [scorer_input("a", cache_namespace=kind) for kind in ("x", "y", "x")]
    )
    assert (first.tokens, other.tokens, same.tokens) == (len(PROBLEM) + 3, len(PROBLEM) + 3, 0)


def test_our_own_model_keeps_the_mark_that_it_was_trained_with(prms):
    usual, other = scorer(prms["own"]).score([scorer_input("a", "b"), ScorerInput(PROBLEM, "a;b", ";")])
    assert usual.rewards == other.rewards


def test_flops_count_what_a_token_is_multiplied_by(tiny, prms):
    for tied in (False, True):
        assert flops_per_token(Checkpoint(tiny(tie_word_embeddings=tied))) == 2 * (BODY + 257 * 64)
    assert flops_per_token(Checkpoint(tiny("gpt2"))) == 2 * (2 * 12 * 64 * 64 + 257 * 64)
    assert flops_per_token(Checkpoint(str(prms["qwen-prm"]))) == 2 * (BODY + 66 * 64)
    made = scorer(prms["rlhflow"])
    [score] = made.score([scorer_input("a")])
    assert score.flops == score.tokens * 2 * BODY
    assert made.weight_bytes < 4 * (BODY + 257 * 64)  # no vocabulary head is held


def test_quantization_applies(prms):
    whole, rounded = (scorer(prms["own"], quantization={"reward": kind}) for kind in ("none", "int8"))
    exact, near = (made.score([scorer_input(*STEPS)])[0].rewards for made in (whole, rounded))
    assert near != exact and near == pytest.approx(exact, abs=0.05)
    assert rounded.weight_bytes < whole.weight_bytes / 3


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_a_bad_input_fails_alone(prms, tmp_path, backend):
    folder = variant(prms["own"], tmp_path / "damaged")
    weights, [poison] = load_file(folder / "model.safetensors"), Checkpoint(str(folder)).hf_tokenizer.encode("!")
    weights["model.embed_tokens.weight"][poison] = torch.nan
    save_file(weights, folder / "model.safetensors")
    made, good = scorer(folder, backend=backend, cache_tokens=300), scorer_input("a", "b")
    faults = {"NaN": "a\n\n!", "window of 512 tokens": "x" * 600, "cache of 300": "x" * 400, "cannot read": "\ud800"}
    *errors, score = made.score([*map(scorer_input, faults.values()), good])
    for message, error in zip(faults, errors, strict=True):
        assert isinstance(error, OutriderError) and message in str(error) and "damaged" in str(error)
    assert score.rewards == pytest.approx(scorer(prms["own"]).score([good])[0].rewards, abs=1e-5)


def test_an_interrupted_batch_leaves_nothing_in_the_cache(prms, monkeypatch):
    made = scorer(prms["own"])

    def interrupt(segments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(made._model, "run", interrupt)
        made.score([scorer_input(*STEPS)])
    assert made.score([scorer_input(*STEPS)]) == scorer(prms["own"]).score([scorer_input(*STEPS)])


def test_a_format_can_be_named_or_found_in_the_weights(prms, tmp_path):
    for format, changes, settings in (
        ("rlhflow", {}, {"reward_format": "rlhflow"}),
        ("skywork", {"architectures": ["Qwen2ForCausalLM"]}, {}),
    ):
        renamed = variant(prms[format], tmp_path / "models" / format[0], **changes)
        assert scorer(renamed, settings).score([scorer_input("a")]) == scorer(prms[format]).score([scorer_input("a")])
    with pytest.raises(InputError, match=r"v_head\.summary\.weight .* is missing"):
        scorer(prms["rlhflow"], {"reward_format": "skywork"})


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"outrider_reward": {"version": 2}}, {}, "version 2, and this outrider reads up to 1"),
        ({"outrider_reward": True}, {}, "must be an object"),
        ({"architectures": ["LlamaForTokenClassification"]}, {}, "not a known kind of reward model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {"reward_format": "judge"}, "Give a causal language"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {"rubric": "Good?"}, "rubric is for a judge"),
        ({}, {"reward_format": "qwen-prm"}, "has no token <extra_0>"),
    ],
)
def test_what_cannot_work_is_refused_without_weights(tiny, tmp_path, changes, settings, message):
    folder = variant(tiny(), tmp_path / "model", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        check_scorer(DecoderConfig("target", reward=str(folder)), ScorerSettings(**settings))
