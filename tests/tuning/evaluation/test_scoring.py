"""Scoring replies, and how a bench uses the scores."""

import json

import pytest

from outrider import InputError
from outrider.platform.prompts import Prompt, load_prompts
from outrider.tuning.bench.quality import QualityEvaluator
from outrider.tuning.denoiser.oracle import write_oracle
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.method_config import MethodConfig, resolve_method_configs
from tests.support.denoisers import family_denoiser
from tests.support.paths import SHARED_DATA
from tests.support.scoring import prompt, quality


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path / 'mine.py'}:grade"

    return write


@pytest.mark.parametrize(
    ("row", "scorer", "reply", "score"),
    [
        (prompt(" Paris\n"), None, "Paris ", 1),
        (prompt("Paris"), None, "It is Paris", 0),
        (prompt("6 x 3\n#### 18"), None, "She makes $18.", 1),
        (prompt(r"So \boxed{\frac{3}{4}}."), None, "It is 0.75", 1),
        (prompt("#### 18"), None, r"\boxed{18}, in 3 steps", 1),
        (prompt("#### 4"), None, "It is 3/4", 0),
        (prompt("#### 18"), "exact", "18", 0),
        (prompt("18", scorer="number"), None, "18.0", 1),
        (prompt("#### Steps\nAdd 2"), None, "2", 0),
        (prompt(), None, "anything", None),
    ],
)
def test_each_row_gets_the_scorer_that_fits(row, scorer, reply, score):
    assert quality([row], [reply], [reply], scorer).score == score


def test_every_gsm8k_reference_is_read_as_a_number():
    if not (path := SHARED_DATA / "gsm8k_test.jsonl").exists():
        pytest.skip(f"shared/data/{path.name} is absent")
    for row in load_prompts(path):
        assert AnswerScorer().score(row, "", f"That is {row.reference.rpartition(' ')[2]}.") == 1


def test_scores_by_category_and_a_failure_scores_nothing():
    rows = [prompt("x", category="a"), prompt("y", category="a"), prompt("z", category="b"), prompt()]
    found = quality(rows, ["x", None, "z", "abcd"], ["x", "y", "z", "abcd"])
    assert (found.score, found.score_by_category) == (pytest.approx(2 / 3), {"a": 0.5, "b": 1})
    assert (found.agreement, found.score_loss, found.loss_basis) == (6 / 7, pytest.approx(1 / 3), "score")


def test_references_that_plain_cannot_match_hide_no_loss():
    rows = [prompt("#### 4", category="maths"), prompt("A long summary.", category="summary")]
    found = quality(rows, ["so 4", "abXXXX"], ["4", "abcd"])
    assert (found.score, found.score_loss, found.loss_basis) == (0.5, pytest.approx(4 / 6), "agreement")


def test_the_users_function_sees_prompt_reply_and_reference(script, capsys):
    name = script("def grade(*given):\n    print('noise')\n    return (given == ('Hi', 'Hello', None)) / 2")
    chat = Prompt(0, "", messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    assert quality([chat], ["Hello"], ["Hello"], name).score == 0.5
    assert capsys.readouterr() == ("", "noise\n")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def grade(a, b, c):\n    return 1 / 0", r"a.jsonl, line 1: .* ZeroDivisionError: .*\(line 2\)"),
        ("def grade(a, b, c): return 85", "returned 85"),
        ("def grade(a, b, c): return float('nan')", "returned nan"),
        ("def grade(a, b, c): pass", "returned None"),
        ("def grade(a): pass", "three arguments"),
        ("def other(): pass", "no function 'grade'"),
        ("def grade(", "SyntaxError"),
        ("raise SystemExit(3)", "failed to load"),
    ],
)
def test_a_bad_function_is_named(script, source, message):
    with pytest.raises(InputError, match=message):
        quality([prompt()], ["a"], ["a"], script(source))


@pytest.mark.parametrize(
    ("row", "scorer", "message"),
    [
        (prompt("a"), "bleu", "Unknown scorer"),
        (prompt("a"), "gone.py:f", "does not exist"),
        (prompt("a"), "number", "line 1: the reference has no number"),
        (prompt(), "exact", "needs references"),
        (prompt(), "task", "line 1: the scorer task needs a prompt such as"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused_at_once(row, scorer, message):
    with pytest.raises(InputError, match=message):
        QualityEvaluator([row], AnswerScorer.from_name(scorer), str)


def test_a_prompt_file_cannot_name_code(script, tmp_path):
    name = script(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Q", "answer": "a", "scorer": name}))
    with pytest.raises(InputError, match="line 1: the scorer is"):
        quality(load_prompts(tmp_path / "a.jsonl"), ["a"], ["a"])
    assert not (tmp_path / "ran").exists()


def test_every_method_gets_the_saved_canvas():
    saved = MethodConfig("lopa", {"block_size": 4, "attention": "full", "threshold": 0.5})
    method_configs = resolve_method_configs(
        ["lopa", "fast-dllm"], {"block_size": 8, "early_stop": "sched", "low_gap": 1}, saved
    )
    canvas, stop = {"block_size": 8, "attention": "full"}, {"early_stop": "sched", "low_gap": 1}
    assert [method_config.options for method_config in method_configs.values()] == [
        canvas,
        canvas | stop | {"threshold": 0.5},
        canvas | stop,
    ]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """Flags for two tasks: one whose tokens can all be committed at once, and one where that goes wrong."""
    folder = tmp_path_factory.mktemp("oracle")
    write_oracle(folder)
    rows = [{"prompt": f"{task} a b c d =", "category": task, "scorer": "task"} for task in ("copy", "shuffle")]
    (folder / "two.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["--model", folder, "--prompts", folder / "two.jsonl", "--methods", "fast-dllm", "--repeats", 1]


def test_bench_scores_a_denoiser_and_counts_its_work_apart(cli, oracle):
    plain, fast = json.loads(cli("bench", *oracle, "--json")[1])["rows"]
    assert (plain["score"], fast["score"], fast["score_loss"]) == (1, 1, 0)
    assert fast["target_passes"] == fast["counters"]["branches"] < plain["target_passes"]
    assert fast["tokens"] == 10 < fast["counters"]["filled"]
    assert fast["tokens_per_s"] and fast["prefill_tokens_per_s"] is None


def test_bench_does_not_recommend_on_speed_alone(cli, oracle):
    out = cli("bench", *oracle, "--set", "threshold=0.1")[1]
    assert "fast-dllm is not counted: it loses 0.500 in score" in out and "Nothing was faster" in out
    assert "score by category" in out and "branch evaluations" in out
    assert "not counted" not in cli("bench", *oracle, "--set", "threshold=0.1", "--max-score-loss", 0.5)[1]


def test_bench_counts_only_what_an_infilling_model_fills(cli, tmp_path):
    (tmp_path / "a.txt").write_text("one <mask> and <mask> in a longer text")
    flags = ["--model", family_denoiser(tmp_path / "bert", "bert"), "--prompts", tmp_path / "a.txt", "--repeats", 1]
    [plain] = json.loads(cli("bench", *flags, "--json")[1])["rows"]
    assert (plain["tokens"], plain["tokens_per_pass"]) == (2, 1)


@pytest.mark.parametrize("flag", [("--peers", "transformers"), ("--stand-in", "target=1")])
def test_bench_refuses_what_needs_a_causal_model(cli, oracle, flag):
    code, _, error = cli("bench", *oracle, *flag)
    assert code == 2 and f"Drop {flag[0]}" in error
