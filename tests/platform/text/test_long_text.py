"""A long text that is encoded or decoded in parts gives what the tokenizers library gives for the whole."""

import random
import threading
from functools import partial
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from outrider.platform.core.cancellation import Cancelled, cancelled_by
from outrider.platform.text import long_text
from outrider.platform.text.long_text import decode_in_slices, encode_in_windows

SOURCE = Path(long_text.__file__).read_text()
LENGTH = 7000
TEXTS = {
    "code": (SOURCE * 3)[: 2 * LENGTH],
    "one letter": "x" + "a" * LENGTH + " end",
    "digits": "n = " + "1234567" * (LENGTH // 7),
    "spaces": "a" + " " * LENGTH + "\nb",
    "special tokens": "one<s> two <s><s>" * (LENGTH // 17),
    "wide characters": "".join(random.Random(0).choices("漢字🙂é \n", k=LENGTH)),
}


def trained(model, trainer, **steps):
    tokenizer = Tokenizer(model)
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.train_from_iterator([SOURCE, *["a" * 64, " " * 64, "1234567" * 9] * 20], trainer)
    return tokenizer


def byte_level():
    """As Llama 3's, which takes digits in threes from the start of a number."""
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*\n+|\s+(?!\S)|\s+|."), "isolated")
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    steps = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    trimming = processors.ByteLevel(trim_offsets=True)
    return trained(models.BPE(), trainer, pre_tokenizer=steps, post_processor=trimming, decoder=decoders.ByteLevel())


def sentencepiece():
    """As Llama 2's, which puts a space before the text and does not split it into words."""
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<s>", *(f"<0x{byte:02X}>" for byte in range(256))], max_token_length=16
    )
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    return trained(
        models.BPE(byte_fallback=True),
        trainer,
        normalizer=spaces,
        post_processor=processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)]),
        decoder=decoders.Sequence(joining),
    )


def word_piece():
    """As BERT's, which drops spaces and has one unknown token for a long word."""
    return trained(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=400, special_tokens=["<s>", "[UNK]"]),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        post_processor=processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 0)]),
        decoder=decoders.WordPiece(cleanup=False),
    )


@pytest.fixture(scope="module", params=[byte_level, sentencepiece, word_piece])
def tokenizer(request):
    return request.param()


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 2500)
    monkeypatch.setattr(long_text, "_SLICE", 101)


@pytest.mark.parametrize("name", TEXTS)
def test_parts_give_the_result_of_the_whole(tokenizer, name):
    for special_tokens in (True, False):
        ids = tokenizer.encode(TEXTS[name], add_special_tokens=special_tokens).ids
        assert encode_in_windows(tokenizer, TEXTS[name], special_tokens) == ids
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    assert "".join(decode_in_slices(decode, ids)) == decode(ids)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_no_run_of_one_character_widens_the_window(make, monkeypatch):
    tokenizer, widths, encode = make(), [], long_text._encode
    monkeypatch.setattr(long_text, "_encode", lambda *args: widths.append(args[3] - args[2]) or encode(*args))
    for text in TEXTS.values():
        encode_in_windows(tokenizer, text, False)
    assert max(widths) == long_text.WINDOW_CHARS


def test_both_stop_when_they_are_cancelled(tokenizer):
    with cancelled_by(event := threading.Event()):
        slices = decode_in_slices(tokenizer.decode, [300] * 1000)
        next(slices)
        event.set()
        for work in (partial(next, slices), partial(encode_in_windows, tokenizer, SOURCE, False)):
            with pytest.raises(Cancelled):
                work()
