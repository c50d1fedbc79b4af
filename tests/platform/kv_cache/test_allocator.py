"""The slot table, against a model that remembers which prefix was written to each slot."""

import random

import pytest

from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV

ACTIONS = {"start": 3, "grow": 4, "seal": 3, "fork": 2, "crop": 1, "end": 1}


def filled(table, tokens, kind="causal"):
    span = SequenceKV(table, kind)
    span.keep(span.allocate(len(tokens)))
    span.cache_prefix(tokens)
    return span


def reusable(table, tokens, kind="causal"):
    span = SequenceKV(table, kind)
    span.reuse_prefix(tokens)
    length = len(span)
    span.truncate(0)
    return length


@pytest.mark.parametrize("seed", range(40))
def test_no_sequence_ever_reads_the_wrong_slot(seed):
    rng, table, written, live = random.Random(seed), KVSlotAllocator(8), {}, []
    for _ in range(1500):
        action = rng.choices(list(ACTIONS), ACTIONS.values())[0] if live else "start"
        action = "end" if len(live) > 4 else action
        span, kind, tokens = entry = rng.choice(live) if live else (None, None, None)
        if action == "start":
            kind, tokens = rng.choice(["causal", "causal", "block"]), rng.choices([0, 1], k=rng.randrange(6))
            (span := SequenceKV(table, kind)).reuse_prefix(tokens)
            live.append((span, kind, tokens[: len(span)]))
        elif action == "grow" and (count := rng.randint(1, 3)) > table.num_free:
            with pytest.raises(KVCacheFull):
                span.allocate(count)
        elif action == "grow":
            slots = span.allocate(count).tolist()
            written |= dict.fromkeys(slots)
            span.keep(kept := rng.sample(slots, rng.randint(count - 1, count)))
            for slot in kept:
                tokens.append(rng.randrange(2))
                written[slot] = (kind, *tokens)
        elif action == "seal":
            span.cache_prefix(tokens[: rng.randrange(8)])
        elif action == "fork":
            live.append((span.fork(), kind, list(tokens)))
        elif action == "crop":
            span.truncate(length := rng.randrange(6))
            del tokens[length:]
        else:
            span.truncate(0)
            live.remove(entry)

        for span, kind, tokens in live:
            assert [written[slot] for slot in span.slots] == [(kind, *tokens[: i + 1]) for i in range(len(tokens))]
        assert table.num_free == 8 - len({slot for span, _, _ in live for slot in span.slots})
    for span, _, _ in live:
        span.truncate(0)
    assert sorted(table.allocate(8)) == list(range(8))


def test_a_slot_that_is_filled_again_inherits_no_successors():
    table = KVSlotAllocator(3)
    earlier, parent = filled(table, [1]), SequenceKV(table)
    parent.keep(parent.allocate(2))
    child = parent.fork()
    parent.cache_prefix([1, 2])  # its second slot, which the child keeps alive, now follows the first of `earlier`
    parent.truncate(0)
    earlier.crop(0)
    filled(table, [9]).crop(0)
    assert reusable(table, [9, 2]) == 1
    child.cache_prefix([1, 2])
    assert reusable(table, [1, 2]) == 2


def test_the_oldest_prefix_is_evicted_from_its_end():
    table = KVSlotAllocator(6)
    filled(table, [1, 2, 3]).crop(0)
    filled(table, [4, 5, 6]).crop(0)
    assert reusable(table, [1, 2, 3, 4]) == 3
    table.allocate(2)
    assert (reusable(table, [1, 2, 3]), reusable(table, [4, 5, 6])) == (3, 1)


def test_only_sealed_slots_under_the_same_mask_are_reused():
    table = KVSlotAllocator(8)
    span = filled(table, [1, 2], "block")
    span.keep(span.allocate(1))
    assert (reusable(table, [1, 2, 3], "block"), reusable(table, [1, 2, 3])) == (2, 0)


def test_equal_prefixes_come_to_share_their_slots():
    table = KVSlotAllocator(8)
    first, second = filled(table, [1, 2, 3]), filled(table, [1, 2, 4])
    assert (first.slots == second.slots).tolist() == [True, True, False]
    assert table.num_free == 4
