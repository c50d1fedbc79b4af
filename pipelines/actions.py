"""What a request's decoder, a coroutine, may ask of the engine."""

from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from outrider.actors.handle import Handle
from outrider.pipelines.outputs import TokenLogprob
from outrider.pipelines.pause import Odds
from outrider.pipelines.sequence import Sequence

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Role:
    """A method behind a handle that takes a list of payloads, and returns a result for each."""

    handle: Handle
    method: str
    drafts: bool = False


@dataclass(eq=False)
class Call:
    """Joins the role's next batch. The coroutine goes on at once, so it may have several calls in flight."""

    role: Role
    payload: Any
    awaited: bool = True  # if not, its result is dropped


@dataclass(frozen=True)
class Wait:
    """Answers with the call's result."""

    call: Call


@dataclass(frozen=True)
class Reserve:
    """Answers with slots in the target's cache. Younger requests are preempted if it is full."""

    count: int


@dataclass(frozen=True)
class Chunk:
    """Answers with how many of the `remaining` prompt tokens the next pass may prefill."""

    remaining: int


@dataclass(frozen=True)
class Commit:
    """Makes tokens final. If they end the reply, the coroutine is closed."""

    tokens: list[int]
    accepted: int  # the first so many were drafted
    logprobs: list[TokenLogprob]
    passes: int = 1  # of the whole target, one after another, since the last commit
    copied: Collection[int] = ()  # as in a Beat
    forced: Collection[int] = ()
    odds: list[Odds] = field(default_factory=list)  # one for each token, if the request weighs them
    ends: Literal["stop", "length"] | None = None  # how the reply ends here, if the tokens do not end it themselves


@dataclass(frozen=True)
class Show:
    """Gives the caller a view of tokens that are not final."""

    canvas: list[int]  # as in a Piece


Action = Call | Wait | Reserve | Chunk | Commit | Show
Steps = Generator[Action, Any, T]


class Schedule(Protocol):
    @property
    def phases(self) -> list[list[Role]]:
        """What a step serves, in order. A phase's roles work at the same time, so those in this process come last."""

    def __call__(self, sequence: Sequence) -> Steps[None]:
        """Starts from the committed tokens, so a request can always be restarted."""

    def plainly(self, sequence: Sequence) -> Steps[None]:
        """Plain decoding, in the same phases, for a request that asks for no speculation."""


def ask(role: Role, payload: Any) -> Steps[Any]:
    call = Call(role, payload)
    yield call
    return (yield Wait(call))
