"""Which prompts a replica is likely to have cached, judged from those that it was sent."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from outrider.pipelines.engine.client import Job
from outrider.platform.kv_cache.isolation import ANONYMOUS_NAMESPACE, block_hashes, is_anonymous
from outrider.platform.text.tokenizer import Tokenizer

BLOCK_TOKENS = 32  # tokens. Less than this is quicker to compute again than to wait for


def prompt_block_hashes(job: Job, tokenizer: Tokenizer) -> list[int]:
    """A hash for each whole block of the prompt, which covers its salt and all the blocks before it.

    An anonymous prompt matches only as far as the engine would share it, since the choice of a replica can be seen.
    """
    prompt, params = job
    keys: list[object] = list(prompt)
    hashes = [hash(ANONYMOUS_NAMESPACE if is_anonymous(params.cache_salt) else params.cache_namespace)]
    if is_anonymous(params.cache_salt):
        for position, sentences in block_hashes(prompt, tokenizer).items():
            keys[position] = sentences
    for start in range(0, len(keys) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *keys[start : start + BLOCK_TOKENS])))
    return hashes[1:]


class PrefixIndex:
    def __init__(self) -> None:
        self._recent: OrderedDict[int, None] = OrderedDict()

    def num_matching_blocks(self, hashes: Sequence[int]) -> int:
        """How many of a prompt's leading blocks."""
        return len(list(takewhile(self._recent.__contains__, hashes)))

    def add(self, hashes: Sequence[int], slots: int) -> None:
        """Forgets as a cache of so many slots does: the stalest prompt first, from its end."""
        for block in reversed(hashes):
            self._recent[block] = None
            self._recent.move_to_end(block)
        while len(self._recent) > slots // BLOCK_TOKENS:
            self._recent.popitem(last=False)
