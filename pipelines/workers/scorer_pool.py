"""One seat in a pool of scorers, which outlasts the hosts that fill it.

The scorer, in this process or on a pool of actors.
"""

import logging
import threading
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from outrider.actors.handle import Handle, WorkerDiedError
from outrider.actors.placement import Placement
from outrider.pipelines.workers.executor import MAX_REPLACEMENTS, REPLACEMENT_WINDOW_S
from outrider.pipelines.workers.scorer import ScorerWorker
from outrider.pipelines.workers.spec import ModelInfo, PlacementPlan
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, OutriderError, first_line, under_setting
from outrider.platform.models.reward.loading import plan_scorer
from outrider.platform.models.reward.scorer import ScorerInput, ScorerOutput, ScorerResults, ScorerSettings
from outrider.platform.scoring.user_functions import FunctionFile, is_function_name

log = logging.getLogger(__name__)


class ScorerReplica:
    """Runs calls in order. A remote one waits for them on a thread of its own, and repeats any whose host is lost."""

    def __init__(self, name: str, placement: Placement, device: str, remote: bool, *recipe: Any) -> None:
        """`recipe` is what `ScorerWorker.load` takes."""
        self._name, self._placement, self._device, self._recipe = name, placement, device, recipe
        self._thread = ThreadPoolExecutor(1, f"outrider-{name}") if remote else None
        self._host: Handle | None = None
        self._hiring, self._closed = threading.Lock(), False
        self._replacements = deque[float](maxlen=MAX_REPLACEMENTS)
        self.failure: OutriderError | None = None  # once it is lost for good
        self._latest: Future[Any] = self._start(self._load)
        self.loaded: Future[ModelInfo] = self._latest

    @property
    def is_idle(self) -> bool:
        return self._latest.done()

    def call(self, method: str, *args: Any) -> Future[Any]:
        def run() -> Any:
            if not self._host:
                self._load()
            assert self._host
            return self._host.call(method, *args).result()

        self._latest = self._start(run)
        return self._latest

    def close(self) -> None:
        """Calls that are still waiting fail."""
        with self._hiring:
            self._closed, self.failure = True, OutriderError(f"The scorer ({self._name}) has been closed.")
        self._dismiss()
        if self._thread:
            self._thread.shutdown(wait=False)

    def _start(self, work: Callable[[], Any]) -> Future[Any]:
        with self._hiring:
            if self._thread and not self._closed:
                return self._thread.submit(self._persist, work)
        future = Future[Any]()
        try:
            future.set_result(self._persist(work))
        except Exception as error:
            future.set_exception(error)
        return future

    def _persist(self, work: Callable[[], Any]) -> Any:
        while not self.failure:
            try:
                return work()
            except WorkerDiedError as lost:
                self._dismiss()
                self._count(lost)
        raise OutriderError(str(self.failure))

    def _load(self) -> ModelInfo:
        with self._hiring:
            if self._closed:
                raise OutriderError(str(self.failure))
            host = self._host = self._placement.start_worker(self._name, ScorerWorker, device=self._device)
        try:
            return host.call("load", *self._recipe).result()
        except BaseException:
            self._dismiss()
            raise

    def _dismiss(self) -> None:
        with self._hiring:
            host, self._host = self._host, None
        if host:
            self._placement.stop_worker(host)

    def _count(self, lost: WorkerDiedError) -> None:
        if self._closed:
            return
        now, times = time.monotonic(), self._replacements
        if len(times) == MAX_REPLACEMENTS and now - times[0] <= REPLACEMENT_WINDOW_S:
            self.failure = OutriderError(
                f"{lost} This scorer was already replaced {len(times)} times in {REPLACEMENT_WINDOW_S // 60} minutes."
            )
        else:
            times.append(now)
        log.warning("%s", self.failure or f"{lost} Starting another.")


__all__ = ["ScorerPool", "ScorerResults", "check_scorer"]

_REMEMBERED_PROBLEMS = 1 << 14


def check_scorer(config: DecoderConfig, settings: ScorerSettings) -> None:
    """Refuses what can be refused about `config.reward` without its weights."""
    if not (function := _function(config)):
        plan_scorer(config, settings)
        return
    function.check()
    if given := [name for name, value in vars(settings).items() if value != getattr(ScorerSettings, name)]:
        raise InputError(
            f"{given[0]} is for a reward model, and {config.reward} is a function. Drop it.", key=(given[0],)
        )


class ScorerPool:
    def __init__(
        self, config: DecoderConfig, settings: ScorerSettings, placement: Placement, seats: PlacementPlan
    ) -> None:
        """Loads a scorer on each of the `seats`, whose devices `placement` has reserved."""
        function, remote = _function(config), config.placement == "ray"
        sharers, self._posts = Counter(seat.device for seat in seats.values()), list[ScorerReplica]()
        for name, seat in seats.items():
            recipe = seat.worker_config(config), settings, function, sharers[seat.device]
            self._posts.append(ScorerReplica(name, placement, seat.device, remote, *recipe))
        try:
            loaded = [post.loaded.result() for post in self._posts]
        except BaseException:
            self.close()
            raise
        self.model_info: dict[str, ModelInfo] = dict(zip(seats, loaded, strict=True))  # by seat
        self._caches = any(each.cache_tokens for each in loaded)
        self._homes = OrderedDict[int, ScorerReplica]()  # by a problem's hash: who has it cached
        self._owed, self._lock = Counter[ScorerReplica](), threading.Lock()  # attempts that each has yet to score

    def submit(self, attempts: Sequence[ScorerInput]) -> Future[ScorerResults]:
        """Does not wait for actors. The future never raises: each attempt has its score or its error."""
        whole, scores, shares = (
            Future[ScorerResults](),
            dict[int, ScorerOutput | OutriderError](),
            defaultdict[ScorerReplica, list[int]](list),
        )
        with self._lock:
            for index, attempt in enumerate(attempts):
                shares[post := self._choose(attempt.prompt)].append(index)
                self._owed[post] += 1

        def collect(post: ScorerReplica, part: Future[ScorerResults]) -> None:
            own = [_named(error)] * len(shares[post]) if (error := part.exception()) else part.result()
            with self._lock:
                self._owed[post] -= len(own)
                scores.update(zip(shares[post], own, strict=True))
                complete = len(scores) == len(attempts)
            if complete:
                whole.set_result([scores[index] for index in range(len(attempts))])

        whole.set_running_or_notify_cancel()
        for post, indices in shares.items():
            post.call("score", [attempts[index] for index in indices]).add_done_callback(partial(collect, post))
        if not attempts:
            whole.set_result([])
        return whole

    def reset(self) -> None:
        """Empties the caches."""
        self._homes.clear()
        for done in [post.call("reset") for post in self._posts]:
            done.exception()  # a scorer that is lost has no cache

    def inspect(self) -> None:
        """Replaces any actor that died while idle. Raises `OutriderError` if the pool is lost for good."""
        for post in self._posts:
            if post.is_idle:
                post.call("ping")
        if all(post.failure for post in self._posts):
            raise OutriderError(str(self._posts[0].failure))

    def close(self) -> None:
        """Ends the actors. The placement is not its own to close."""
        for post in self._posts:
            post.close()

    def _choose(self, problem: str) -> ScorerReplica:
        """Whoever has the problem in its cache, or else the least busy."""
        post = self._homes.pop(key := hash(problem), None)
        if not post or post.failure:
            post = min(self._posts, key=lambda post: (bool(post.failure), self._owed[post]))
            self._posts.append(self._posts.pop(self._posts.index(post)))  # so that idle ones take turns
        if self._caches:
            self._homes[key] = post
            if len(self._homes) > _REMEMBERED_PROBLEMS:
                self._homes.popitem(last=False)
        return post


def _function(config: DecoderConfig) -> FunctionFile | None:
    name = str(config.reward)
    with under_setting("reward"):
        if name.endswith((".py", ".py:")):
            raise InputError(f"Name the function in {name.rstrip(':')} too, as FILE.py:FUNCTION.")
        return FunctionFile.read(name) if is_function_name(name) else None


def _named(error: BaseException) -> OutriderError:
    known = isinstance(error, OutriderError)
    return OutriderError(str(error) if known else f"The scorer failed: {type(error).__name__}: {first_line(error)}")
