"""The prompts that the search uses, and those that are kept for the finalists."""

import itertools
import random
from collections.abc import Callable, Sequence

from outrider.platform.prompts import Prompt, sample
from outrider.tuning.load import Load


def halves(
    prompts: Sequence[Prompt], limit: int, load: Load, seed: int, usable: Callable[[Prompt], bool] = lambda _: True
) -> tuple[list[Prompt], list[Prompt]]:
    """The two halves share no prompt, unless there is only one. `usable` is asked only about the prompts drawn."""
    if load.arrivals or prompts[0].lengths:  # a trace's neighbouring rows share their prefixes
        return _stretches(prompts, limit, seed, usable)
    distinct = list({_content(prompt): prompt for prompt in reversed(prompts)}.values())[::-1]
    chosen = sample(distinct, limit, seed, usable)
    search = sample(chosen, (len(chosen) + 1) // 2 or 1, seed)
    final = _unseen(chosen, search) or search
    return _mixed(search, seed), _mixed(final, seed)


def _stretches(
    prompts: Sequence[Prompt], limit: int, seed: int, usable: Callable[[Prompt], bool]
) -> tuple[list[Prompt], list[Prompt]]:
    """Two stretches of a log, one after the other, so that each keeps its rhythm."""
    start = random.Random(seed).randrange(max(1, len(prompts) - limit + 1))
    in_order = sorted(prompts, key=lambda prompt: prompt.arrival or 0)
    later = list(itertools.islice(filter(usable, in_order[start:]), limit))
    earlier = list(itertools.islice(filter(usable, reversed(in_order[:start])), limit - len(later)))
    stretch = earlier[::-1] + later
    search = stretch[: (len(stretch) + 1) // 2]
    return search, _unseen(stretch, search) or search


def _mixed(prompts: list[Prompt], seed: int) -> list[Prompt]:
    """A category at a time would mislead a pruner, which sees only the first few."""
    turns: dict[str | None, int] = {}

    def turn(prompt: Prompt) -> int:
        turns[prompt.category] = turns.get(prompt.category, 0) + 1
        return turns[prompt.category]

    return sorted(random.Random(seed).sample(prompts, len(prompts)), key=turn)


def _unseen(prompts: Sequence[Prompt], seen: Sequence[Prompt]) -> list[Prompt]:
    contents = set(map(_content, seen))
    return [prompt for prompt in prompts if _content(prompt) not in contents]


def _content(prompt: Prompt) -> str:
    if prompt.lengths:
        return prompt.where
    prompt = prompt.without_body()  # which keeps the choice that a saved sweep made
    return repr(prompt.token_ids or prompt.messages or [{"role": "user", "content": prompt.text}])
