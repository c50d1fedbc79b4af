"""What a search can do: start steps, have paths scored, and settle text.

A search is a coroutine. It yields what it waits for, and returns the path that is the reply. Work that it starts runs
meanwhile, batched with every other request's. Nothing that it is told depends on timing, so a reply repeats.
"""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from outrider.pipelines.engine.outputs import Stats
from outrider.pipelines.engine.request import Pause, Request
from outrider.pipelines.search.generator import GeneratorInfo
from outrider.pipelines.search.options import RewardOptions, SearchOptions
from outrider.pipelines.search.path import GeneratorRole, Path, SearchStep, shared_steps
from outrider.platform.models.reward.scorer import ScorerInput
from outrider.platform.prompts.prompt import TokenizedChat
from outrider.platform.sampling.params import GREEDY_BELOW, SamplingParams
from outrider.platform.sampling.sampler import derive_key

T = TypeVar("T")
NO_PAUSE = Pause()
_COMBINE: dict[str, Callable[[list[float]], float]] = {"last": itemgetter(-1), "min": min, "prod": math.prod}
_OWN_DRAWS = 1 << 32  # a child key that no position has


@dataclass(eq=False)
class PendingResult(Generic[T]):
    value: T | None = None
    cancelled: bool = False


@dataclass(frozen=True)
class GenerateOp:
    pending: PendingResult[Any]
    path: Path
    generator: GeneratorRole
    params: SamplingParams
    stream: int
    pause: Pause


class LogprobOp(GenerateOp):
    """The target is given the path as part of its prompt, and scores it."""


@dataclass(frozen=True)
class ScoreOp:
    pending: PendingResult[float]
    input: ScorerInput


Searching = Generator[Sequence[PendingResult[Any]], None, T]


def wait(pendings: Sequence[PendingResult[T]]) -> Searching[list[T]]:
    yield pendings
    return [pending.value for pending in pendings]  # type: ignore[misc]


class Search:
    """One request's. The conductor collects its `orders` and `settled` steps each time that the coroutine waits."""

    def __init__(
        self, request: Request, options: SearchOptions, voices: dict[GeneratorRole, GeneratorInfo], overlaps: bool
    ) -> None:
        self.params, self.root, self.stats = request.params, Path(request.sample), Stats()
        self.random = np.random.default_rng(derive_key(derive_key(request.seed, _OWN_DRAWS), request.sample))
        self.scorer_has_own_device = overlaps  # whether the scorer has a device of its own
        target, prompt = voices["target"], request.prompt
        self.prompt_text = prompt.question if isinstance(prompt, TokenizedChat) else target.tokenizer.decode(prompt)
        self.prompts = {writer: list(voice.encode_prompt(prompt, target)) for writer, voice in voices.items()}
        self.ops: list[GenerateOp | ScoreOp] = []
        self.settled: tuple[SearchStep, ...] = ()
        self._options, self._voices = options, voices
        # By stream: the path beyond which nobody has seen its noise. One that the search has dropped is not kept.
        self._tips = WeakValueDictionary({request.sample: self.root})
        self._rewards: dict[ScorerInput, PendingResult[float]] = {}
        self._forks = Counter[tuple[int, int]]()

    def start_step(
        self, path: Path, until: Pause = NO_PAUSE, writer: GeneratorRole = "target", **sampling: Any
    ) -> PendingResult[Path]:
        """Begins one more step. `sampling` changes the request's settings. A finished path comes back as it is."""
        if path.finish:
            return PendingResult(path)
        params = replace(self.params, **sampling) if sampling else self.params
        self.ops.append(GenerateOp(pending := PendingResult[Path](), path, writer, params, self._stream(path), until))
        return pending

    def append(self, path: Path, ids: Sequence[int], writer: GeneratorRole = "target") -> Path:
        """The path with a step of these of the target's tokens, credited to `writer`. No model runs."""
        target = self._voices["target"]
        whole, stopped = target.detokenize_reply(self.prompts["target"], [*path.ids(), *ids], self.params)
        text, told = self.retokenize_step(path, "target", ids, whole[len(path.text) :], stopped)
        order = GenerateOp(PendingResult(), path, writer, self.params, self._stream(path), NO_PAUSE)
        return self.add_step(order, SearchStep(writer, text, told), stopped)

    def start_logprobs(self, path: Path) -> PendingResult[list[float]]:
        """Begins to find the target's own log-probability of each token that leaves room for another."""
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, cache_salt=self.params.cache_salt)
        fitting = Path(path.stream, (SearchStep("target", "", {"target": path.ids()[: self._room("target") - 1]}),))
        self.ops.append(LogprobOp(pending := PendingResult[list[float]](), fitting, "target", params, 0, NO_PAUSE))
        return pending

    def start_score(self, path: Path, reference: Path | None = None) -> PendingResult[float]:
        """Begins to find the path's reward. The same text is judged only once."""
        assert isinstance(self._options, RewardOptions), "the method must declare that it has a scorer"
        text = reference.text if reference else None
        attempt = ScorerInput(self.prompt_text, path.text, self._options.separator, text, self.params.cache_namespace)
        if attempt not in self._rewards:
            self._rewards[attempt] = PendingResult[float]()
            self.ops.append(ScoreOp(self._rewards[attempt], attempt))
        return self._rewards[attempt]

    def extend(
        self, paths: Iterable[Path], until: Pause = NO_PAUSE, writer: GeneratorRole = "target", **sampling: Any
    ) -> Searching[list[Path]]:
        """Each path with one more step. A path that is given twice gets two different ones."""
        return wait([self.start_step(path, until, writer, **sampling) for path in paths])

    def rivals(self, paths: Sequence[Path], until: Pause = NO_PAUSE) -> Searching[list[Path]]:
        """As `extend`, for candidates that compete, and so are sampled even if the request is greedy."""
        return self.extend(paths, until, **(self.candidate_sampling if len(paths) > 1 else {}))

    def score(self, paths: Iterable[Path]) -> Searching[list[float]]:
        return wait([self.start_score(path) for path in paths])

    def best(self, paths: Sequence[Path]) -> Searching[Path]:
        """The earliest of the best scored. A lone path needs no score."""
        rewards = (yield from self.score(paths)) if len(paths) > 1 else [0.0]
        return paths[rewards.index(max(rewards))]

    def settle(self, *paths: Path) -> None:
        """Promises that the reply will begin as all of these do, which lets those steps be streamed."""
        self.settled = max(self.settled, shared_steps(paths), key=len)

    def can_generate(self, path: Path, writer: GeneratorRole) -> bool:
        """Whether the model has room for more. A drafter's may run out before the target's does."""
        return sum(len(step.ids[writer]) for step in path.steps) < self._room(writer)

    @property
    def candidate_sampling(self) -> dict[str, Any]:
        """The change to the request's sampling that makes candidates differ."""
        return {"temperature": self._options.explore} if self.params.temperature < GREEDY_BELOW else {}

    def combine_rewards(self, rewards: list[float]) -> float:
        assert isinstance(self._options, RewardOptions)
        return _COMBINE[self._options.combine](rewards)

    def retokenize_step(
        self, path: Path, writer: GeneratorRole, ids: Sequence[int], text: str, stopped: bool
    ) -> tuple[str, dict[GeneratorRole, Sequence[int]]]:
        """A step's text, and its ids for each model. A stop string is cut from `text`, but is in everyone's ids."""
        voice, uncut = self._voices[writer], text
        if not all(each.shares_ids for each in self._voices.values()):
            ids, uncut = voice.detokenize_step(self.prompts[writer] + path.ids(writer), ids, stopped)
        told = {
            name: ids if v is voice else v.retokenize(ids, uncut, voice, stopped) for name, v in self._voices.items()
        }
        return text if stopped else uncut, told

    def add_step(self, order: GenerateOp, step: SearchStep, stopped: bool) -> Path:
        path = Path(order.stream, (*order.path.steps, step), "stop" if stopped else None)
        if not stopped and not self.can_generate(path, "target"):
            path = replace(path, finish="length")
        self._tips[order.stream] = path
        return path

    def _room(self, writer: GeneratorRole) -> int:
        return min(self.params.max_tokens, self._voices[writer].max_model_len - len(self.prompts[writer]))

    def _stream(self, path: Path) -> int:
        """A path's first heir goes on in its stream, so a search that never forks writes plain decoding's text."""
        if self._tips.get(path.stream) is path:
            del self._tips[path.stream]
            return path.stream
        self._forks[path.stream, path.length] += 1
        return derive_key(derive_key(path.stream, path.length), self._forks[path.stream, path.length])
