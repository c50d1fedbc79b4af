"""Which tokens a grammar allows next, after committed text and after any draft of it. llguidance does the parsing."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.segments import TokenBitmask

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

# llguidance follows a chain of references by recursion, and an overflow ends the process. Untouched pages are free.
_STACK_BYTES, _STACK_SIZE_LOCK = 1 << 29, threading.Lock()


class GrammarMatcher:
    """One reply's state in its grammar. The grammar is compiled at first use, so a matcher can be sent to a drafter.

    Callers pass the whole committed reply each time, and it only grows, so a rejected draft leaves no trace.
    """

    def __init__(self, model: ModelSource | str, grammar: str) -> None:
        self._model, self._grammar = model, grammar
        self._matcher: LLMatcher | None = None
        self._consumed: list[int] = []  # the tokens that the matcher has consumed
        self._num_committed = 0  # how many of those tokens are committed
        self._masks: dict[tuple[int, ...], TokenBitmask | None] = {}  # by drafted path

    def __reduce__(self) -> tuple[type["GrammarMatcher"], tuple[ModelSource | str, str]]:
        return GrammarMatcher, (self._model, self._grammar)

    def token_bitmask(self, reply: Sequence[int], path: Sequence[int] = ()) -> TokenBitmask | None:
        """The tokens allowed after `reply` and `path`. None if `path` breaks the grammar or ends the reply."""
        if len(reply) != self._num_committed or not self._masks:
            self._masks = {}
            self._masks[()] = self._mask(reply, ())
            if not self._masks[()].any():  # type: ignore[union-attr]
                self._masks = {}
                raise InputError(f"The grammar is too complex after {len(reply)} tokens. Simplify it.")
        path = tuple(path)
        known = next(length for length in range(len(path), -1, -1) if path[:length] in self._masks)
        for length in range(known + 1, len(path) + 1):
            before, token = self._masks[path[: length - 1]], path[length - 1]
            is_allowed = before is not None and is_token_allowed(before, token)
            goes_on = is_allowed and token not in _llguidance_tokenizer(self._model).eos_tokens
            self._masks[path[:length]] = self._mask(reply, path[:length]) if goes_on else None
        return self._masks[path]

    def forced_token(self, reply: Sequence[int], path: Sequence[int] = ()) -> int | None:
        """The token after `reply` and `path`, if only one is allowed."""
        allowed = self.token_bitmask(reply, path)
        if allowed is None or np.count_nonzero(allowed) != 1:
            return None
        bits = int(allowed[word := int(allowed.argmax())])
        return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def _mask(self, reply: Sequence[int], path: tuple[int, ...]) -> TokenBitmask:
        """The mask is empty if the parser hits a limit, which fails the request only if this path is committed."""
        matcher = self._seek(reply, path)
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        return np.zeros_like(mask) if matcher.is_error() else mask

    def _seek(self, reply: Sequence[int], path: tuple[int, ...]) -> "LLMatcher":
        wanted, consumed, shared = [*reply, *path], self._consumed, min(self._num_committed, len(reply))
        while shared < min(len(wanted), len(consumed)) and wanted[shared] == consumed[shared]:
            shared += 1
        # A matcher never recovers from an error, and some grammars cannot be rolled back at all.
        excess, matcher = len(consumed) - shared, self._matcher
        if matcher is None or matcher.is_error() or (excess and not matcher.rollback(excess)):
            matcher, shared = compile_grammar(self._model, self._grammar).deep_copy(), 0
        if shared < len(wanted):
            matcher.consume_tokens(wanted[shared:])
        self._matcher, self._consumed, self._num_committed = matcher, wanted, len(reply)
        return matcher


def is_token_allowed(allowed: TokenBitmask, token: int) -> bool:
    return token >> 5 < len(allowed) and bool(allowed[token >> 5] >> (token & 31) & 1)


@lru_cache(maxsize=32)
def compile_grammar(model: ModelSource | str, grammar: str) -> "LLMatcher":
    """A shared matcher at the grammar's start, to be copied. Raises if the grammar is invalid, too complex or empty."""
    from llguidance import LLMatcher

    tokenizer, lark = _llguidance_tokenizer(model), LLMatcher.grammar_from_lark(grammar)
    matcher = _on_deep_stack(LLMatcher, tokenizer, lark, log_level=0, limits=_parser_limits())
    if not matcher.is_error():
        matcher.compute_bitmask()
    if matcher.is_error():
        raise InputError(f"The grammar cannot be used: {_one_line(matcher.get_error())}", key=("grammar",))
    return matcher


def grammar_error(grammar: str) -> str:
    """Why no model could follow the grammar, or "" if it is valid. It needs no tokenizer."""
    from llguidance import LLMatcher

    lark = LLMatcher.grammar_from_lark(grammar)
    is_error, messages = _on_deep_stack(LLMatcher.validate_grammar_with_warnings, lark, limits=_parser_limits())
    return _one_line(messages[0]) if is_error else ""


def _on_deep_stack(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with ThreadPoolExecutor(1) as deep:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                running = deep.submit(function, *args, **kwargs)
            finally:
                threading.stack_size(usual)
        return running.result()


def _parser_limits() -> "LLParserLimits":
    """Limits that allow an object with 2,000 optional properties, each of which takes four items of a parser's row."""
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


def _one_line(error: str) -> str:
    """llguidance's message without the grammar that it quotes. The cause of an error in a regex is on a later line."""
    first, *others = error.splitlines()
    causes = [line for line in others if line.startswith("error: ")]
    return " ".join([first[:500], *causes[:1]])


@lru_cache(maxsize=16)
def _llguidance_tokenizer(model: ModelSource | str) -> "LLTokenizer":
    from llguidance.hf import from_tokenizer

    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.text.tokenizer import Tokenizer

    checkpoint = Checkpoint(model)
    if not (eos_token_ids := sorted(Tokenizer(checkpoint).eos_token_ids)) or checkpoint.hf_tokenizer is None:
        raise InputError(f"{model} has no tokenizer or no end token, so it cannot follow a grammar.", key=("grammar",))
    try:
        size = max(checkpoint.vocab_size, len(checkpoint.hf_tokenizer))
        return from_tokenizer(checkpoint.hf_tokenizer, size, eos_token_ids)
    except ValueError as error:
        problem = f"The tokenizer of {model} cannot follow a grammar: {first_line(error)}"
        raise InputError(problem, key=("grammar",)) from None
