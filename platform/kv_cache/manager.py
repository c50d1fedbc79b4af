"""The KV cache manager: the scheduler's view of the target's cache."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from outrider.platform.core.segments import Int32Array
from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV
from outrider.platform.kv_cache.isolation import ANONYMOUS_NAMESPACE, is_anonymous, sentence_hashes
from outrider.platform.sampling.params import SamplingParams

if TYPE_CHECKING:
    from outrider.platform.text.tokenizer import Tokenizer


class KVCacheManager:
    """Allocates and frees the slots of an engine's sequences, and shares cached prefixes within each tenant."""

    def __init__(self, num_slots: int, tokenizer: "Tokenizer") -> None:
        self.num_slots, self._tokenizer = num_slots, tokenizer
        self._allocator = KVSlotAllocator(num_slots)

    @property
    def num_free_slots(self) -> int:
        """The slots that no sequence holds, including cached slots that could be evicted."""
        return self._allocator.num_free

    @property
    def num_cached_slots(self) -> int:
        return self._allocator.num_cached

    @property
    def hidden_state_bytes(self) -> int:
        """The host memory that the hidden states of running sequences and cached prefixes take."""
        return self._allocator.hidden_states.num_bytes

    def new_sequence(self, prompt: Sequence[int], params: SamplingParams) -> SequenceKV:
        """An empty list of slots, in the namespace of the request's tenant."""
        if is_anonymous(params.cache_salt):
            return SequenceKV(self._allocator, ANONYMOUS_NAMESPACE, sentence_hashes(prompt, self._tokenizer))
        return SequenceKV(self._allocator, params.cache_namespace)

    def reuse_prefix(self, kv: SequenceKV, tokens: Sequence[int]) -> None:
        """Gives `kv` the longest cached prefix of `tokens`, short of the last token, whose logits are needed."""
        kv.reuse_prefix(tokens[:-1])

    def allocate_slots(self, kv: SequenceKV, count: int) -> Int32Array | None:
        """Reserves `count` slots for `kv`, or returns None if too few are free."""
        try:
            return kv.allocate(count)
        except KVCacheFull:
            return None

    def free(self, kv: SequenceKV, tokens: Sequence[int]) -> None:
        """Frees all the slots of `kv`. Those that hold `tokens` stay in the prefix cache until they are evicted."""
        kv.cache_prefix(tokens)
        kv.truncate(0)
