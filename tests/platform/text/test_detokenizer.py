"""The incremental detokenizer gives the text of a whole decoding, cut before the first stop string."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from outrider.platform.text.detokenizer import IncrementalDetokenizer

SPECIAL = 256
WORDS = ["▁", "▁a", "b", "▁ab"]
TEXTS = st.text("ab 😀漢é\n", max_size=30)


def decode_bytes(ids):
    return bytes(id for id in ids if id != SPECIAL).decode(errors="replace")


def sentencepiece():
    """As Llama 2's: it strips a leading space, and one bad byte spoils the whole run of bytes that it is in."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", *WORDS]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def spell(units):
    special = {"<s>": [SPECIAL]} | {word: [id] for id, word in enumerate(WORDS, SPECIAL + 1)}
    return [id for unit in units for id in special.get(unit, unit.encode())]


def pieces_of(decode, prompt, reply, stops=()):
    stream, pieces = IncrementalDetokenizer(decode, prompt, stops), []
    for token in reply:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.flush()]


@settings(max_examples=300)
@given(TEXTS, TEXTS, st.lists(st.text("ab 😀漢", min_size=1, max_size=3), max_size=3))
def test_pieces_add_up_to_the_reply_before_its_first_stop(prompt, reply, stops):
    seen = next((reply[:end] for end in range(len(reply)) if any(stop in reply[:end] for stop in stops)), reply)
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
    assert "".join(pieces_of(decode_bytes, list(prompt.encode()), reply.encode(), stops)) == expected


UNITS = st.lists(st.sampled_from([*WORDS, "<s>", "😀", "漢", "\n"]), max_size=25)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*WORDS, "😀", "漢", "\n"]), max_size=8), UNITS)
@example(["漢", "漢"], ["漢"])
@example(["▁a", *["<s>"] * 5], ["▁a"])
def test_byte_fallback_and_leading_spaces_survive(prompt, reply):
    decode, prompt, reply = sentencepiece().decode, [SPECIAL, *spell(prompt)], spell(reply)
    assert "".join(pieces_of(decode, prompt, reply)) == decode(prompt + reply)[len(decode(prompt)) :]


@given(st.lists(st.sampled_from([0x80, 0x9F, 0xBD, 0xBF, 0xEF, 0xF0, 0xFF, SPECIAL]), min_size=150, max_size=200))
def test_invalid_bytes_read_as_in_a_whole_decoding(reply):
    assert "".join(pieces_of(decode_bytes, [97], reply)) == decode_bytes(reply)


def test_only_a_possible_stop_is_held_back():
    assert pieces_of(decode_bytes, [97], b"xabxab", ["abc"]) == ["x", "", "", "abx", "", "", "ab"]


def test_the_earliest_stop_in_a_token_wins():
    assert pieces_of(lambda ids: "".join(["-", "xabcd"][id] for id in ids), [0], [1], ["c", "abcd"]) == ["x", ""]


def test_a_broken_end_of_the_prompt_is_mended_or_left_there():
    assert "".join(pieces_of(decode_bytes, list("a\ufffd".encode()), b"bc")) == "bc"
    emoji = list("😀".encode())
    assert "".join(pieces_of(decode_bytes, [97, *emoji[:2]], [*emoji[2:], 98])) == "😀b"


@pytest.mark.parametrize("unit", [b"a", "😀".encode(), [SPECIAL], b"\xff", "\ufffd".encode()], ids=repr)
def test_work_is_linear_in_the_reply(unit):
    def work(repeats):
        sizes = []
        pieces_of(lambda ids: sizes.append(len(ids)) or decode_bytes(ids), [97] * 500, list(unit) * repeats, ["zz"])
        return sum(sizes)

    assert work(2000) < 4.6 * work(500)
