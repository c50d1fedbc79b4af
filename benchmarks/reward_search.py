"""What a process reward model buys on unseen word problems: scores against FLOPs, with paired 95% intervals.

`search` compares best-of-n and reward-beam with one sample. `rsd` tunes a threshold on separate problems, and compares
it with the target. Without --reward, only the baselines run. Runs that --out already holds are not repeated.
"""

import json
from argparse import Namespace
from statistics import fmean
from typing import Any

import numpy as np
from common import parser, report_progress, save

from outrider import LLM, SamplingParams
from outrider.pipelines.engine.outputs import Output
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.profiling.flops import flops_per_token
from outrider.platform.prompts import fingerprint
from outrider.platform.scoring.answers import group_by_answer
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.training.tasks.prm.word_problems import SEPARATOR, ProblemSplit, word_problems

ROLES = ("target", "draft", "reward")
MAX_TOKENS = 64
Run = list[list[dict[str, Any]]]  # for each problem, its replies


class Experiment:
    """Runs decoders on the word problems, and keeps each run's results in --out."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self._runs = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}

    def plain(self, model: str, **sampling: Any) -> Run:
        return self._run("test", {"model": model, "method": "plain"}, sampling)

    def guided(self, method: str, options: dict[str, Any], split: ProblemSplit = "test", **sampling: Any) -> Run:
        decoder = {"model": self.args.model, "method": method, "reward": self.args.reward}
        decoder |= {"options": options | {"separator": SEPARATOR, "speculation": "plain"}}
        return self._run(split, decoder | ({"draft": self.args.draft} if method == "rsd" else {}), sampling)

    def _run(self, split: ProblemSplit, decoder: dict[str, Any], sampling: dict[str, Any]) -> Run:
        prompts = word_problems(split, self.args.problems if split == "test" else self.args.tuning_problems)
        if (key := json.dumps([fingerprint(prompts), decoder, sampling])) in self._runs:
            return self._runs[key]
        report_progress(f"{split}: {decoder} {sampling}", len(self._runs), len(self._runs) + 1)
        params, scoring = SamplingParams(max_tokens=MAX_TOKENS, **sampling), AnswerScorer()
        each = [SamplingParams(max_tokens=MAX_TOKENS, seed=seed, **sampling) for seed in range(len(prompts))]
        with LLM(**decoder, threads=self.args.threads, activations=self.args.activations) as llm:
            # Every generator first caches the worked examples, so that they count toward no method's cost.
            for speculate in (False, True):
                llm.chat(word_problems("train", 1)[0].messages, SamplingParams(max_tokens=1, speculate=speculate))
            outputs = iter(llm.chat([prompt.messages for prompt in prompts], each))
        flops = flops_per_token(Checkpoint(decoder["model"]))
        self._runs[key] = [
            [_reply(own := next(outputs), flops) | {"score": scoring.score(p, "", own.text)} for _ in range(params.n)]
            for p in prompts
        ]
        save(self.args.out, self._runs)
        return self._runs[key]


def _reply(output: Output, flops: float) -> dict[str, Any]:
    stats = {"target_flops": output.stats.target_tokens * flops} | dict(output.stats)
    return {"text": output.text} | {role: stats.get(f"{role}_flops", 0) for role in ROLES}


def search(runs: Experiment) -> None:
    args, sampled = runs.args, {"temperature": runs.args.temperature}
    samples = runs.plain(args.model, n=args.n, **sampled)
    rows = {
        # The score is the mean over all samples. The cost is that of the first, which read the problem.
        "one sample": [[_with_cost(fmean(r["score"] for r in own), own[:1])] for own in samples],
        "greedy": runs.plain(args.model),
        "self-consistency, of those samples": [[_with_cost(_vote(own)["score"], own)] for own in samples],
        "any of those samples (a ceiling)": [[_with_cost(max(r["score"] for r in own), own)] for own in samples],
    }
    if args.reward:
        rows["best-of-n"] = runs.guided("best-of-n", {"n": args.n}, **sampled)
        rows["reward-beam"] = runs.guided(
            "reward-beam", {"beams": args.beams, "branches": args.n // args.beams}, **sampled
        )
    show(rows)


def rsd(runs: Experiment) -> None:
    args = runs.args
    rows = {"target": runs.plain(args.model)}
    if args.reward:
        rows["drafter"] = runs.plain(args.draft)
        budget, trials = mean_cost(rows["target"]) / 2, {}
        for threshold in args.thresholds:
            trials[threshold] = runs.guided("rsd", {"threshold": threshold}, "tune")
        show({f"tuning, threshold {threshold}": run for threshold, run in trials.items()})
        # The best score within the budget, or failing that the nearest to it.
        best = min(trials, key=lambda t: (max(budget, spent := mean_cost(trials[t])), -scores(trials[t]).mean(), spent))
        rows[f"rsd, threshold {best}"] = runs.guided("rsd", {"threshold": best})
    show(rows)


def _vote(replies: list[dict[str, Any]]) -> dict[str, Any]:
    return replies[max(group_by_answer([reply["text"] for reply in replies]), key=len)[0]]


def _with_cost(score: float, replies: list[dict[str, Any]]) -> dict[str, Any]:
    return {"score": score} | {role: sum(reply[role] for reply in replies) for role in ROLES}


def cost(reply: dict[str, Any]) -> float:
    return sum(reply[role] for role in ROLES)


def mean_cost(run: Run) -> float:
    return fmean(cost(reply) for [reply] in run)


def scores(run: Run) -> np.ndarray:
    return np.array([100 * reply["score"] for [reply] in run])


def show(rows: dict[str, Run]) -> None:
    """Prints each row against the first. Intervals come from resampling the problems, the same way for every row."""
    baseline = next(iter(rows.values()))
    picks = np.random.default_rng(0).integers(len(baseline), size=(10_000, len(baseline)))

    def interval(values: np.ndarray, over: np.ndarray | None = None, form: str = ".1f") -> str:
        over = np.ones(len(values)) if over is None else over
        low, high = np.percentile(values[picks].sum(1) / over[picks].sum(1), [2.5, 97.5])
        return f"{values.sum() / over.sum():{form}} ({low:{form}} to {high:{form}})"

    def costs(run: Run) -> np.ndarray:
        return np.array([cost(reply) for [reply] in run], float)

    print(f"\n| {len(baseline)} problems | Score, % | Gain | FLOPs, relative | GFLOPs: {', '.join(ROLES)} |")
    print("|---" * 5 + "|")
    for name, run in rows.items():
        gain, ratio = (
            interval(scores(run) - scores(baseline), form="+.1f"),
            interval(costs(run), costs(baseline), ".2f"),
        )
        by_role = ", ".join(f"{fmean(reply[role] for [reply] in run) / 1e9:.0f}" for role in ROLES)
        print(f"| {name} | {interval(scores(run))} | {gain} | {ratio} | {by_role} |")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("experiment", choices=("search", "rsd"))
    flags.add_argument("--reward", help="the folder that `outrider train prm` wrote")
    flags.add_argument("--problems", type=int, default=200, help="problems from the test split")
    flags.add_argument("--tuning-problems", type=int, default=40, help="problems from the tune split")
    flags.add_argument("--thresholds", type=float, nargs="+", default=[0.02, 0.05, 0.12], help="for rsd to try")
    flags.add_argument("--n", type=int, default=4, help="candidates, of whole replies or of each step")
    flags.add_argument("--beams", type=int, default=2, help="beams, which share the candidates of a step")
    flags.add_argument("--temperature", type=float, default=0.8, help="the sampling temperature")
    flags.add_argument("--threads", type=int, help="CPU threads")
    flags.add_argument("--activations", default="float32", help="float32 or bfloat16")
    args = flags.parse_args()
    {"search": search, "rsd": rsd}[args.experiment](Experiment(args))
