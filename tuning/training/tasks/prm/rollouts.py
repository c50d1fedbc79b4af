"""Labels the steps of sampled solutions by rolling each out to an answer, as in Math-Shepherd (Wang et al., 2024)."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Output
from outrider.platform.models.reward.scorer import ScorerInput
from outrider.platform.prompts import Prompt
from outrider.platform.prompts.prompt import TokenizedChat
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.sampling.sampler import derive_key
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.storage import append_row, read_rows

FORMAT_VERSION = 1
SolutionSteps = tuple[str, ...]


class ScoredReply(NamedTuple):
    """A sampled solution or a rollout, with the score of its final answer."""

    text: str
    given: int  # how many of its steps it was started from. A solution has none, and a rollout has some
    score: float


@dataclass(frozen=True)
class ProblemRecord:
    """All that was sampled for one problem. It is a line of labels.jsonl."""

    key: str  # a hash of the prompt
    problem: str  # as a scorer is given it
    separator: str
    replies: list[ScoredReply]

    def steps(self, text: str) -> SolutionSteps:
        return tuple(ScorerInput(self.problem, text, self.separator).steps)

    def labels(self) -> dict[SolutionSteps, float]:
        """For each run of first steps, the mean score that it leads to.

        Replies that share steps pool their evidence: a step's label is the mean over all that was sampled next, which
        is either an end, with its score, or another step, with its label.
        """
        totals = defaultdict[SolutionSteps, float](float)
        counts, sampled = Counter[SolutionSteps](), Counter[SolutionSteps]()
        for reply in self.replies:
            steps = self.steps(reply.text)
            totals[steps] += reply.score
            counts[steps] += 1
            sampled.update(steps[:end] for end in range(reply.given + 1, len(steps) + 1))
        labels = {}
        for steps in sorted(sampled, key=len, reverse=True):
            labels[steps] = totals[steps] / counts[steps]
            totals[steps[:-1]] += sampled[steps] * labels[steps]
            counts[steps[:-1]] += sampled[steps]
        return labels


def read_records(path: Path) -> dict[str, ProblemRecord]:
    """Returns the records of a labels.jsonl, by key."""

    def parse(row: dict[str, Any]) -> ProblemRecord:
        replies = [ScoredReply(*each) for each in row["replies"]]
        return ProblemRecord(row["key"], row["problem"], row["separator"], replies)

    return {record.key: record for record in read_rows(path, FORMAT_VERSION, parse)}


class EncodedProblem(NamedTuple):
    """A problem's prompt, with its token ids and its sampling settings."""

    key: str
    prompt: Prompt
    ids: list[int]
    params: SamplingParams


class _Start(NamedTuple):
    """A problem and some first steps, from which `replies` replies are to be sampled."""

    problem: EncodedProblem
    replies: int
    steps: int = 0
    ids: Sequence[int] = ()


@dataclass(frozen=True)
class RolloutLabeller:
    """Samples `solutions` for each problem, and then as many replies as give each of their steps `rollouts`."""

    decoder: Decoder
    separator: str
    solutions: int
    rollouts: int

    def label_all(self, problems: list[EncodedProblem], path: Path, progress: ProgressCallback) -> list[ProblemRecord]:
        """Returns each problem's record, in order of key. Those that the file lacks are added a batch at a time."""
        records, size = read_records(path), self.decoder.config.max_batch // 2 + 1
        missing = [problem for problem in problems if problem.key not in records]
        for start in range(0, len(missing), size):
            progress("labelling steps by rollouts", len(problems) - len(missing) + start, len(problems))
            for record in self.label(missing[start : start + size]):
                append_row(path, FORMAT_VERSION, vars(record))
                records[record.key] = record
        return [records[key] for key in sorted(problem.key for problem in problems)]

    def label(self, problems: Sequence[EncodedProblem]) -> list[ProblemRecord]:
        """Two batches: the solutions, and then the rollouts, which find their starts in the prefix cache."""
        records = {each.key: ProblemRecord(each.key, self._problem(each.ids), self.separator, []) for each in problems}
        solved = self._sample([_Start(each, self.solutions) for each in problems], records)
        starts = (self._starts(each, records[each.key], own) for each, own in zip(problems, solved, strict=True))
        self._sample([start for own in starts for start in own], records)
        return list(records.values())

    def _problem(self, ids: list[int]) -> str:
        return ids.question if isinstance(ids, TokenizedChat) else self.decoder.tokenizer.decode(ids)

    def _starts(self, problem: EncodedProblem, record: ProblemRecord, solutions: list[Output]) -> Iterator[_Start]:
        """A solution is itself a rollout of each of its steps, so only the shortfall is sampled."""
        seen, ids = Counter[SolutionSteps](), dict[SolutionSteps, list[int]]()
        for solution in solutions:
            steps = record.steps(solution.text)
            for count, cut in enumerate(self._cuts(solution), 1):
                seen[steps[:count]] += 1
                ids.setdefault(steps[:count], solution.token_ids[:cut])
        for steps, count in seen.items():
            if count < self.rollouts:
                yield _Start(problem, self.rollouts - count, len(steps), ids[steps])

    def _cuts(self, solution: Output) -> list[int]:
        """The token count at the end of each step but the last. Encoding the text again could give other tokens."""
        ids, parts = solution.token_ids, solution.text.split(self.separator)
        ends = accumulate(len(part) + len(self.separator) for part in parts)
        closed = [end for part, end in zip(parts, ends, strict=True) if part.strip()][:-1]
        decode = self.decoder.tokenizer.decode
        cuts = (bisect_left(range(len(ids)), end, key=lambda count: len(decode(ids[:count]))) for end in closed)
        return [cut for cut in cuts if cut < len(ids)]

    def _sample(self, starts: list[_Start], records: dict[str, ProblemRecord]) -> list[list[Output]]:
        """Samples each start's replies, scores them into its problem's record, and returns them."""
        outputs = iter(self.decoder.outputs([_job(start) for start in starts]))
        written = [[next(outputs) for _ in range(start.replies)] for start in starts]
        for start, own in zip(starts, written, strict=True):
            record, before = records[start.problem.key], self.decoder.tokenizer.decode(start.ids)
            for output in own:
                score = AnswerScorer().score(start.problem.prompt, record.problem, text := before + output.text)
                record.replies.append(ScoredReply(text, start.steps, score or 0.0))
        return written


def _job(start: _Start) -> Job:
    """The job's seed depends only on the problem and the given tokens, so the batch that it is in changes nothing."""
    key, _, prompt, params = start.problem
    seed = reduce(derive_key, start.ids, derive_key(params.seed or 0, int(key, 16)))
    params = replace(params, n=start.replies, seed=seed, max_tokens=params.max_tokens - len(start.ids))
    return [*prompt, *start.ids], params
