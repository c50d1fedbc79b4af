"""A regular expression as an automaton over tokens, and the best path through it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from outrider.pipelines.diffusion.canvas import Floats
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.segments import Int32Array

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

_DEAD, _ENDED, _FIRST = range(3)  # the expression's own states are numbered from _FIRST


class TokenAutomaton:
    """A regular expression's automaton over token ids.

    Tokens with the same transitions form a class. There are far fewer classes than tokens, so the search is over them.
    """

    def __init__(self, regex: str, texts: Sequence[str], eos_token_ids: Collection[int]) -> None:
        """A token with no text is never used. End tokens may follow a match, and nothing else may follow them."""
        machine = _machine(re.sub(r"^\^|(?<!\\)\$$", "", regex))  # the whole reply must match in any case
        number = {state: index for index, state in enumerate(machine.states, _FIRST)}
        self._start, states = number[machine.initial], np.arange(_FIRST + len(number), dtype=np.int32)
        self._accepts = np.isin(states, [_ENDED, *(number[state] for state in machine.finals)])
        steps: dict[int | None, Int32Array] = defaultdict(lambda: np.full_like(states, _DEAD))
        for state, edges in machine.map.items():
            for symbol, target in edges.items():
                steps[symbol][number[state]] = number[target]

        classes: dict[bytes, int] = {}
        self._class = np.empty(len(texts), np.intp)
        for token, text in enumerate(texts):
            moves = states if text else steps[None]
            for character in text:
                moves = steps[machine.alphabet[character]][moves]
            if token in eos_token_ids:
                moves = np.where(self._accepts, _ENDED, _DEAD).astype(np.int32)
            self._class[token] = classes.setdefault(moves.tobytes(), len(classes))
        self._moves = np.stack([np.frombuffer(moves, np.int32) for moves in classes])  # [classes, states]

    @classmethod
    def compile(cls, regex: str, checkpoint: "Checkpoint") -> Self:
        if (tokenizer := checkpoint.hf_tokenizer) is None:
            raise InputError(f"{checkpoint.name} has no tokenizer files, and regex needs its tokens' text. Add them.")
        # Each token is decoded after itself, since a decoder may drop the space that begins a text.
        ids = range(min(len(tokenizer), checkpoint.vocab_size))
        flags = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        once, twice = (tokenizer.batch_decode([[id] * count for id in ids], **flags) for count in (1, 2))
        texts = ["" if "\ufffd" in one + two else two[len(one) :] for one, two in zip(once, twice, strict=True)]
        eos_token_ids = checkpoint.eos_token_ids | {tokenizer.eos_token_id}
        return cls(regex, texts + [""] * (checkpoint.vocab_size - len(texts)), eos_token_ids)

    def best_path(self, tokens: Int32Array, mask_id: int, scores: Mapping[int, Floats]) -> Int32Array | None:
        """The best-scoring match, filled up to the last mask in `scores`, or None. Other masks score 0."""
        free = np.where(np.arange(len(self._class)) == mask_id, -np.inf, 0).astype(np.float32)
        rows = {at: row + free for at, row in scores.items()}
        best, possible = {at: self._by_class(row) for at, row in rows.items()}, self._by_class(free)
        ahead = np.empty((len(tokens) + 1, len(self._accepts)))  # the best total from each position and state on
        ahead[-1] = np.where(self._accepts, 0, -np.inf)
        for at in reversed(range(len(tokens))):
            if tokens[at] == mask_id:
                ahead[at] = (best.get(at, possible)[:, None] + ahead[at + 1][self._moves]).max(0)
            else:
                ahead[at] = ahead[at + 1][self._moves[self._class[tokens[at]]]]
        if ahead[0, self._start] == -np.inf:
            return None

        path, state = tokens.copy(), self._start
        for at in range(max(rows) + 1):
            if tokens[at] == mask_id:
                path[at] = (rows.get(at, free) + ahead[at + 1][self._moves[:, state]][self._class]).argmax()
            state = self._moves[self._class[path[at]], state]
        return path

    def _by_class(self, scores: Floats) -> Floats:
        best = np.full(len(self._moves), -np.inf, np.float32)
        np.maximum.at(best, self._class, scores)
        return best


def _machine(regex: str) -> Any:
    import interegular  # every method's file is imported, and only this one needs it

    try:
        return interegular.parse_pattern(regex).to_fsm().reduce()
    except Exception as error:  # interegular raises many types for a pattern that it cannot compile
        raise InputError(f"regex {regex!r} has no finite automaton: {first_line(error)}. Rewrite it.") from None
