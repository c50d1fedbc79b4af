"""What each format of process reward model is shown, and where each step's reward is read.

Positions are recorded as the input is built, since a reply may itself hold a format's marker. `tokenizer` is always
the reward model's own, as transformers loads it: `Checkpoint.stock_tokenizer`.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple
from uuid import uuid4

from outrider.platform.models.reward.scorer import ScorerInput

QWEN_MARK, SHEPHERD_MARK = "<extra_0>", " ки"
_QWEN_SYSTEM = r"Please reason step by step, and put your final answer within \boxed{}."


class RewardTokens(NamedTuple):
    ids: list[int]
    reward_positions: list[int]  # ascending: the position whose final state gives each reward


def skywork_input(tokenizer: Any, attempt: ScorerInput, mark: str | None = None) -> RewardTokens:
    """Also that of `outrider train prm`. Each step is closed by the last token of `mark`, or else of the separator."""
    ids, reads = encode(tokenizer, f"{tokenizer.bos_token or ''}{attempt.prompt}\n"), []
    closer = encode(tokenizer, mark or attempt.separator)[-1]
    for step in attempt.steps:
        ids += [*encode(tokenizer, step), closer]
        reads.append(len(ids) - 1)
    return RewardTokens(ids, reads)


def qwen_input(tokenizer: Any, attempt: ScorerInput) -> RewardTokens:
    blank = uuid4().hex  # stands for a turn while the template is rendered
    turns = [("system", _QWEN_SYSTEM), ("user", attempt.prompt), ("assistant", blank)]
    opening = render(tokenizer, turns).partition(blank)[0]
    first, *others = (step + QWEN_MARK for step in attempt.steps)
    return _read_at_ends(tokenizer, [opening + first, *others])


def rlhflow_input(tokenizer: Any, attempt: ScorerInput) -> RewardTokens:
    """Each step is a turn that the model answers with +, and is read where it would predict that."""
    blank, (first, *others) = uuid4().hex, attempt.steps
    turns = [turn for step in (f"{attempt.prompt} {first}", *others) for turn in (("user", step), ("assistant", blank))]
    opening, *later, _ = render(tokenizer, turns).split(blank)
    return _read_at_ends(tokenizer, [opening, *(f"+{part}" for part in later)])


def shepherd_input(tokenizer: Any, attempt: ScorerInput) -> RewardTokens:
    first, *others = (step + SHEPHERD_MARK for step in attempt.steps)
    parts = [f"{attempt.prompt} {first}", *(attempt.separator + step for step in others)]
    return _read_at_ends(tokenizer, parts, special_tokens=True)


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def render(tokenizer: Any, turns: Sequence[tuple[str, str]], **switches: bool) -> str:
    """Each turn is a role and its text."""
    messages = [{"role": role, "content": content} for role, content in turns]
    return tokenizer.apply_chat_template(messages, tokenize=False, **switches)


def _read_at_ends(tokenizer: Any, parts: list[str], special_tokens: bool = False) -> RewardTokens:
    """Encoded as one text, since a tokenizer may put a space before each that it is given."""
    encoded = tokenizer("".join(parts), add_special_tokens=special_tokens, return_offsets_mapping=True, verbose=False)
    positions = [position for position, (_, end) in enumerate(encoded["offset_mapping"]) if end]  # not an added BOS
    starts = [encoded["offset_mapping"][position][0] for position in positions]
    reads = [positions[bisect_left(starts, end) - 1] for end in accumulate(map(len, parts))]
    return RewardTokens(encoded["input_ids"][: reads[-1] + 1], reads)
