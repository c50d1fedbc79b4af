"""What a request's decoder, a coroutine, may ask of the engine."""

from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from outrider.actors.handle import Handle
from outrider.pipelines.engine.outputs import TokenLogprob, TokenStats
from outrider.pipelines.engine.sequence import Sequence

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class BatchedMethod:
    """A worker's method that takes a list of payloads, and returns a result for each, or None."""

    handle: Handle
    method: str
    is_drafter: bool = False


@dataclass(eq=False)
class Call:
    """Joins the role's next batch. The coroutine goes on at once, so it may have several calls in flight."""

    callee: BatchedMethod
    payload: Any
    awaited: bool = True  # if not, its result is dropped


@dataclass(frozen=True)
class Wait:
    """Answers with the call's result."""

    call: Call


@dataclass(frozen=True)
class AllocateSlots:
    """Answers with slots in the target's cache. Younger requests are preempted if it is full."""

    count: int


@dataclass(frozen=True)
class SchedulePrefill:
    """Answers with how many of the `remaining` prompt tokens the next pass may prefill."""

    remaining: int


@dataclass(frozen=True)
class CommitTokens:
    """Makes tokens final. If they end the reply, the coroutine is closed."""

    tokens: list[int]
    accepted: int  # the first so many were drafted
    logprobs: list[TokenLogprob]
    passes: int = 1  # of the whole target, one after another, since the last commit
    copied: Collection[int] = ()  # as in a Beat
    forced: Collection[int] = ()
    token_stats: list[TokenStats] = field(default_factory=list)  # one for each token, if the request weighs them
    finish_reason: Literal["stop", "length"] | None = (
        None  # how the reply ends here, if the tokens do not end it themselves
    )


@dataclass(frozen=True)
class EmitCanvas:
    """Gives the caller a view of tokens that are not final."""

    canvas: list[int]  # as in a Piece


Action = Call | Wait | AllocateSlots | SchedulePrefill | CommitTokens | EmitCanvas
LoopCoroutine = Generator[Action, Any, T]


class DecodeLoop(Protocol):
    @property
    def phases(self) -> list[list[BatchedMethod]]:
        """What a step serves, in order. A phase's roles work at the same time, so those in this process come last."""

    def __call__(self, sequence: Sequence) -> LoopCoroutine[None]:
        """Starts from the committed tokens, so a request can always be restarted."""

    def without_speculation(self, sequence: Sequence) -> LoopCoroutine[None]:
        """Plain decoding, in the same phases, for a request that asks for no speculation."""


def call_and_wait(role: BatchedMethod, payload: Any) -> LoopCoroutine[Any]:
    call = Call(role, payload)
    yield call
    return (yield Wait(call))
