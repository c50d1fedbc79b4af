"""The slot allocator, checked against a record of which prefix was written to each slot."""

import random

import pytest

from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV

ACTIONS = {"start": 5, "grow": 4, "cache": 3, "truncate": 1, "end": 1}


def cached(allocator, tokens, namespace="causal"):
    kv = SequenceKV(allocator, namespace)
    kv.keep(kv.allocate(len(tokens)))
    kv.cache_prefix(tokens)
    return kv


def num_reusable(allocator, tokens, namespace="causal"):
    kv = SequenceKV(allocator, namespace)
    kv.reuse_prefix(tokens)
    count = kv.num_computed_tokens
    kv.truncate(0)
    return count


def drop_first_slot(allocator, kv):
    """Does what a policy that evicts tokens from a running sequence would."""
    allocator.free(kv.slots[:1].tolist())
    kv.slots = kv.slots[1:]


@pytest.mark.parametrize("seed", range(40))
def test_no_sequence_ever_reads_the_wrong_slot(seed):
    rng, allocator, written, live = random.Random(seed), KVSlotAllocator(8), {}, []
    for _ in range(1500):
        action = rng.choices(list(ACTIONS), ACTIONS.values())[0] if live else "start"
        action = "end" if len(live) > 4 else action
        kv, namespace, tokens = entry = rng.choice(live) if live else (None, None, None)
        if action == "start":
            namespace, tokens = rng.choice(["causal", "causal", "block"]), rng.choices([0, 1], k=rng.randrange(6))
            (kv := SequenceKV(allocator, namespace)).reuse_prefix(tokens)
            live.append((kv, namespace, tokens[: kv.num_computed_tokens]))
        elif action == "grow" and (count := rng.randint(1, 3)) > allocator.num_free:
            with pytest.raises(KVCacheFull):
                kv.allocate(count)
        elif action == "grow":
            slots = kv.allocate(count).tolist()
            written |= dict.fromkeys(slots)
            kv.keep(kept := rng.sample(slots, rng.randint(count - 1, count)))
            for slot in kept:
                tokens.append(rng.randrange(2))
                written[slot] = (namespace, *tokens)
        elif action == "cache":
            kv.cache_prefix(tokens[: rng.randrange(8)])
        elif action == "truncate":
            kv.truncate(length := rng.randrange(6))
            del tokens[length:]
        else:
            kv.truncate(0)
            live.remove(entry)

        for kv, namespace, tokens in live:
            assert [written[slot] for slot in kv.slots] == [(namespace, *tokens[: i + 1]) for i in range(len(tokens))]
            assert kv.num_computed_tokens == len(tokens)
        assert allocator.num_free == 8 - len({slot for kv, _, _ in live for slot in kv.slots})
    for kv, _, _ in live:
        kv.truncate(0)
    assert sorted(allocator.allocate(8)) == list(range(8))


def test_a_slot_that_is_filled_again_inherits_no_successors():
    allocator = KVSlotAllocator(2)
    drop_first_slot(allocator, kv := cached(allocator, [1, 2]))  # the second slot stays alive, and the first is evicted
    cached(allocator, [9]).truncate(0)
    assert num_reusable(allocator, [9, 2]) == 1
    kv.truncate(0)
    cached(allocator, [1, 2])
    assert num_reusable(allocator, [1, 2]) == 2


def test_a_dropped_slot_moves_no_position_and_ends_the_cached_prefix():
    allocator = KVSlotAllocator(8)
    kv = cached(allocator, [1, 2, 3])
    drop_first_slot(allocator, kv)
    kv.keep(kv.allocate(3))
    kv.cache_prefix([1, 2, 3, 4, 5, 6])
    assert (kv.num_computed_tokens, len(kv.slots), num_reusable(allocator, [1, 2, 3, 4, 5, 6])) == (6, 5, 3)
    kv.truncate(4)
    assert (kv.num_computed_tokens, len(kv.slots)) == (4, 3)
    kv.truncate(0)
    assert allocator.num_free == 8


def test_the_oldest_prefix_is_evicted_from_its_end():
    allocator = KVSlotAllocator(6)
    cached(allocator, [1, 2, 3]).truncate(0)
    cached(allocator, [4, 5, 6]).truncate(0)
    assert num_reusable(allocator, [1, 2, 3, 4]) == 3
    allocator.allocate(2)
    assert (num_reusable(allocator, [1, 2, 3]), num_reusable(allocator, [4, 5, 6])) == (3, 1)


def test_only_cached_slots_in_the_same_namespace_are_reused():
    allocator = KVSlotAllocator(8)
    kv = cached(allocator, [1, 2], "block")
    kv.keep(kv.allocate(1))
    assert (num_reusable(allocator, [1, 2, 3], "block"), num_reusable(allocator, [1, 2, 3])) == (2, 0)


def test_equal_prefixes_come_to_share_their_slots():
    allocator = KVSlotAllocator(8)
    first, second = cached(allocator, [1, 2, 3]), cached(allocator, [1, 2, 4])
    assert (first.slots == second.slots).tolist() == [True, True, False]
    assert allocator.num_free == 4
