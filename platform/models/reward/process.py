"""The input of each format of process reward model, and the position at which each step's reward is read.

Positions are recorded while the input is built, since a reply may itself contain a format's marker. `tokenizer` is
always the reward model's own `Checkpoint.hf_tokenizer`.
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
    """The input of a causal reward model."""

    ids: list[int]
    reward_positions: list[int]  # ascending: the positions whose final hidden states give the rewards


def skywork_input(tokenizer: Any, input: ScorerInput, mark: str | None = None) -> RewardTokens:
    """Skywork's and `outrider train prm`'s format. A step ends in the last token of `mark`, or of the separator."""
    ids, reward_positions = encode(tokenizer, f"{tokenizer.bos_token or ''}{input.prompt}\n"), []
    end_token = encode(tokenizer, mark or input.separator)[-1]
    for step in input.steps:
        ids += [*encode(tokenizer, step), end_token]
        reward_positions.append(len(ids) - 1)
    return RewardTokens(ids, reward_positions)


def qwen_input(tokenizer: Any, input: ScorerInput) -> RewardTokens:
    placeholder = uuid4().hex  # a placeholder for the assistant's turn while the template is rendered
    turns = [("system", _QWEN_SYSTEM), ("user", input.prompt), ("assistant", placeholder)]
    opening = render(tokenizer, turns).partition(placeholder)[0]
    first, *others = (step + QWEN_MARK for step in input.steps)
    return _read_at_ends(tokenizer, [opening + first, *others])


def rlhflow_input(tokenizer: Any, input: ScorerInput) -> RewardTokens:
    """RLHFlow's format: each step is a turn that the model answers with +. The reward is read just before that +."""
    placeholder, (first, *others) = uuid4().hex, input.steps
    turns = [
        turn for step in (f"{input.prompt} {first}", *others) for turn in (("user", step), ("assistant", placeholder))
    ]
    opening, *later, _ = render(tokenizer, turns).split(placeholder)
    return _read_at_ends(tokenizer, [opening, *(f"+{part}" for part in later)])


def shepherd_input(tokenizer: Any, input: ScorerInput) -> RewardTokens:
    first, *others = (step + SHEPHERD_MARK for step in input.steps)
    parts = [f"{input.prompt} {first}", *(input.separator + step for step in others)]
    return _read_at_ends(tokenizer, parts, special_tokens=True)


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def render(tokenizer: Any, turns: Sequence[tuple[str, str]], **switches: bool) -> str:
    """Applies the chat template to (role, text) pairs."""
    messages = [{"role": role, "content": content} for role, content in turns]
    return tokenizer.apply_chat_template(messages, tokenize=False, **switches)


def _read_at_ends(tokenizer: Any, parts: list[str], special_tokens: bool = False) -> RewardTokens:
    """Reads a reward at each part's end. The parts are encoded as one text, since a tokenizer may prefix a space."""
    encoded = tokenizer("".join(parts), add_special_tokens=special_tokens, return_offsets_mapping=True, verbose=False)
    positions = [position for position, (_, end) in enumerate(encoded["offset_mapping"]) if end]  # not an added BOS
    starts = [encoded["offset_mapping"][position][0] for position in positions]
    reward_positions = [positions[bisect_left(starts, end) - 1] for end in accumulate(map(len, parts))]
    return RewardTokens(encoded["input_ids"][: reward_positions[-1] + 1], reward_positions)
