"""The cost and the score of guided search methods in a bench, a sweep and a report."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from outrider import LLM, InputError, SamplingParams
from outrider.dashboards.report.page import write_report
from outrider.pipelines.decoder import Decoder
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.profiling.flops import flops_per_token
from outrider.platform.prompts import Prompt
from outrider.tuning.bench.comparison import tied_with_winner
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.workload import Workload
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.method_config import resolve_method_configs
from outrider.tuning.results import files
from outrider.tuning.results.schema import Results
from outrider.tuning.results.tracking.runs import method_run_data
from outrider.tuning.sweep.config import read_sweep
from tests.support.decoders import LETTERS
from tests.support.scoring import prompt, quality
from tests.support.sweeps import in_process, tune  # noqa: F401

LENGTH, N = 8, 4
SAMPLING = {"max_tokens": LENGTH, "temperature": 1.0, "ignore_eos": True, "logit_bias": LETTERS}
SOURCE = "def share(prompt, reply):\n    return reply.count('a') / max(1, len(reply))\n"
NO_SPECULATION = {"speculation": "plain"}


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    (file := tmp_path_factory.mktemp("reward") / "reward.py").write_text(SOURCE)
    return f"{file}:share"


@pytest.fixture(scope="module")
def compared(tiny, reward):
    """The prompts have no start in common, so none is found in the cache."""
    config = DecoderConfig(tiny(), "plain", tiny(num_hidden_layers=1), reward=reward, threads=1)
    method_configs = resolve_method_configs(
        ["speculative", "best-of-n", "rsd"], NO_SPECULATION | {"n": N, "threshold": 0}
    )
    prompts = [Prompt(n, "", token_ids=[70 + n] * 5) for n in range(6)]
    with Decoder(config) as decoder:
        workload = Workload.build(decoder, prompts, SamplingParams(**SAMPLING))
        return run_bench(decoder, method_configs, workload, scorer=AnswerScorer.from_name(reward), max_score_loss=1)


def test_every_method_has_its_cost_counted_by_role(compared, tiny):
    plain, speculative, best, rsd = compared.rows
    big, small = (flops_per_token(Checkpoint(folder)) for folder in (tiny(), tiny(num_hidden_layers=1)))
    rows = 5 + LENGTH - 1  # the last token is never read
    assert (plain.cost["target_tokens"], plain.cost["draft_tokens"], plain.flops_ratio) == (rows, 0, 1)
    assert plain.gflops_per_reply == pytest.approx(rows * big / 1e9)
    assert speculative.cost["draft_flops"] == pytest.approx(speculative.cost["draft_tokens"] * small) != 0
    assert speculative.flops_ratio > 1
    assert 5 + N * (LENGTH - 1) <= best.cost["target_tokens"] <= N * rows
    assert best.counters["discarded_tokens"] == 6 * (N - 1) * LENGTH and best.memory_gb > plain.memory_gb
    assert (rsd.cost["target_flops"], rsd.flops_ratio) == (0, pytest.approx(small / big))


def test_beside_a_search_all_are_timed_whole_and_judged_by_score(compared):
    for row in compared.rows:
        assert row.tokens_per_s == pytest.approx(row.tokens / (sum(row.time_split.values()) - row.time_split["queue"]))
    plain, _, best, _ = compared.rows
    pair = replace(compared, rows=[plain, best])
    assert pair.winner is best and best.score_interval[0] < best.score < best.score_interval[1]
    assert tied_with_winner(pair) == [plain]  # six prompts prove nothing


def test_the_cost_reaches_the_files_the_page_and_mlflow(compared, tmp_path):
    files.write_results(Results("0", "bench", "bench", compared), tmp_path)
    results, best = files.read_results(tmp_path), compared.rows[2]
    assert results.final.rows == compared.rows
    spent = [each["target_flops"] for each in results.final.requests if each["method"] == best.method]
    assert sum(spent) / 6 == pytest.approx(best.cost["target_flops"])
    names = write_report(results, tmp_path)
    assert {"figures/flops.png", "figures/seconds.png", "tables/cost.csv"} <= set(names)
    assert f"for {best.flops_ratio:.2f} times its FLOPs" in (tmp_path / "report.html").read_text()
    logged = {name: value for name, _, value in method_run_data(results, best).metrics}
    assert (logged["cost/target_tokens"], logged["score_low"]) == (best.cost["target_tokens"], best.score_interval[0])


def test_the_intervals_are_wilsons_and_agresti_and_mins():
    ours, plain = "y" * 30 + "n" * 20, "y" * 16 + "n" * 14 + "y" * 4 + "n" * 16
    found = quality([prompt("y")] * 50, ours, plain)
    assert found.score_interval == pytest.approx((0.4618, 0.7239), abs=1e-4)
    half = 1.96 * (19 - 10**2 / 52) ** 0.5 / 52  # 14 prompts gained and 4 lost, and half of one more each
    assert found.gain_interval == pytest.approx((10 / 52 - half, 10 / 52 + half))


def test_a_gain_on_a_task_that_plain_always_fails_is_no_loss():
    found = quality([prompt("y")] * 4, "yyxx", "nnnn")
    assert (found.score_loss, found.loss_basis) == (-0.5, "score")


@pytest.fixture
def guided(tiny, tmp_path):
    (tmp_path / "reward.py").write_text(SOURCE)
    (tmp_path / "more.txt").write_text("".join(f"{'say ' * (n % 4)}{n}\n" for n in range(16)))
    return {
        "prompts": "more.txt",
        "decoder": {"model": tiny(), "reward": "reward.py:share", "threads": 1, "options": NO_SPECULATION},
        "scorer": "reward.py:share",
        "sampling": SAMPLING,
        "methods": ["best-of-n"],
        "space": {"n": [1, 4, 12]},
        "repeats": 1,
    }


@pytest.mark.slow
def test_a_sweep_trades_score_for_flops_either_way(tune, guided, tmp_path):  # noqa: F811
    most = tune(**guided, objective="score", constraints={"flops_ratio": 4.5})
    assert {trial.options["n"]: (trial.basis, trial.feasible) for trial in most.trials} == {
        n: ("measured", n < 12) for n in (1, 4, 12)
    }
    assert most.best["options"]["n"] == 4 and not most.by_concurrency
    with LLM.from_config(tmp_path / "out" / "best.yaml") as llm:
        assert llm.generate(["say"], SamplingParams(**SAMPLING, seed=0))[0].stats["reward_calls"] == 4

    floor = min(most.final.winner.score, *(t.figures["score"] for t in most.trials if t.options["n"] == 4))
    assert tune("least", **guided, objective="gflops_per_reply", constraints={"score": floor}).best == most.best

    (tmp_path / "other.py").write_text(SOURCE.replace("'a'", "'b'"))
    guided["decoder"]["reward"] = "other.py:share"
    with pytest.raises(InputError, match=r"decoder\.reward was .share in a file with the hash"):
        tune(**guided, objective="score", constraints={"flops_ratio": 4.5})


def test_a_job_names_no_path_in_its_temporary_folder(tune, guided, sweep_file, tmp_path, monkeypatch):  # noqa: F811
    sweep_file(**guided, objective="score", trials=1)
    upload = tmp_path / "runtime_resources" / "working_dir_files" / "package"
    shutil.copytree(tmp_path, upload, ignore=shutil.ignore_patterns("runtime_resources"))
    monkeypatch.chdir(upload)
    monkeypatch.setattr("tests.support.sweeps.read_sweep", lambda _: read_sweep(Path("sweep.yaml")))
    tune()
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["reward"] == "./reward.py:share"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"profile": "any.json"}, "best-of-n is only ever run for real"),
        ({"sampling": {"speculate": False}}, "speculate"),
        ({"sampling": {"trace": True}}, "trace"),
    ],
)
def test_what_a_sweep_cannot_honour_is_refused(sweep_file, guided, changes, message):
    with pytest.raises(InputError, match=message):
        read_sweep(sweep_file(**guided | changes))


def test_peers_refuse_a_setting_by_name(tiny):
    with Decoder(DecoderConfig(tiny())) as decoder:
        workload = Workload.build(
            decoder, [Prompt(0, "", "a")], replace(SamplingParams(), cache_salt="x", prompt_logprobs=0)
        )
        with pytest.raises(InputError, match="Drop cache_salt, prompt_logprobs"):
            run_bench(decoder, resolve_method_configs([], {}), workload, peers=["transformers"])


def test_the_commands_know_a_guided_method(cli, tiny, reward):
    flags = ["--method", "best-of-n", "--set", "n=2", "--set", "speculation=plain", "--max-tokens", 4]
    models = ["--model", tiny(), "--reward", reward]
    assert "4 more discarded, about" in cli("generate", *flags, *models, "--ignore-eos", "hi")[2]
    code, out, _ = cli("check", *flags, *models)
    assert code == 0 and "share (a function)" in out and "GFLOPs in all" in out
    code, _, error = cli("verify", *flags, "--limit", 2, "--temperature", 0)
    assert code == 0 and "best-of-n is lossy: it looks for another reply" in error
    assert "Drop --stand-in" in cli("bench", *flags, *models, "--stand-in", "target=1")[2]
    [listed] = (each for each in json.loads(cli("methods", "--json")[1]) if each["name"] == "best-of-n")
    assert (listed["family"], listed["reward"]) == ("guided", "required")
