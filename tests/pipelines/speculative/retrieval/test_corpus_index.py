"""Suffix automata against plain search, and the file that holds one."""

import json
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.speculative.retrieval import corpus_index
from outrider.pipelines.speculative.retrieval.corpus import SEPARATOR
from outrider.pipelines.speculative.retrieval.corpus_index import check_index, read_index, write_index
from outrider.pipelines.speculative.retrieval.suffix_automaton import SuffixAutomaton, SuffixMatch
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.fingerprint import sweep_fingerprint
from tests.conftest import SMOL
from tests.support.decoders import PROMPTS, decoder, run, total
from tests.support.drafter_files import letters_index
from tests.support.exactness import assert_exact_method

TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=24)


def ends_of(pattern, text):
    return [end for end in range(len(pattern), len(text) + 1) if text[end - len(pattern) : end] == pattern]


def longest_suffix(tokens, text):
    return next(tokens[start:] for start in range(len(tokens) + 1) if ends_of(tokens[start:], text))


@given(TEXTS)
def test_a_growing_automaton_finds_the_earliest_longest_repeat(tokens):
    automaton = SuffixAutomaton()
    for size, token in enumerate(tokens, 1):
        automaton.extend([token])
        match, suffix = automaton.longest_repeat(), longest_suffix(tokens[:size], tokens[: size - 1])
        assert match.length == len(suffix)
        assert automaton.continuation(match.state, 99) == (tokens[ends_of(suffix, tokens)[0] : size] if suffix else [])


@given(st.lists(TEXTS, min_size=1, max_size=3), st.lists(st.integers(0, 3), min_size=1, max_size=16))
def test_a_frozen_automaton_matches_copies_and_counts(documents, tokens):
    text, automaton, match = (
        [token for document in documents for token in (*document, SEPARATOR)],
        SuffixAutomaton(),
        SuffixMatch(),
    )
    automaton.extend(text)
    frozen = automaton.freeze()
    assert frozen.is_valid()
    for size, token in enumerate(tokens, 1):
        match, suffix = frozen.advance(match, [token]), longest_suffix(tokens[:size], text)
        assert match.length == len(suffix)
        if suffix:
            ends = ends_of(suffix, text)
            assert frozen.continuation(match.state, 99) == text[ends[0] : text.index(SEPARATOR, ends[0])]
            after = [text[end] for end in ends]
            shares = {token: after.count(token) / len(after) for token in after if token != SEPARATOR}
            found = [(token, share) for token, share, _ in frozen.successors(match.state, 9)]
            assert found == sorted(shares.items(), key=lambda item: (-item[1], item[0]))


@pytest.mark.parametrize("method", ["sam-decoding", "aded"])
def test_an_index_of_earlier_replies_drafts_them(tiny, tmp_path, method):
    without = run(decoder(method, tiny()))
    write_index(tmp_path / "index", [output.token_ids for output in without], Checkpoint(tiny()))
    outputs = run(decoder(method, tiny(), options={"corpus": str(tmp_path / "index")}))
    assert [output.token_ids for output in outputs] == [output.token_ids for output in without]
    assert total(outputs, "accepted") > total(without, "accepted") + 8 * len(PROMPTS)


@pytest.mark.parametrize("fallback", ["model", "none"])
def test_the_contract_holds_with_a_corpus_and_each_fallback(tiny, fallback):
    options = {"corpus": letters_index(tiny()), "len_bias": 1, "fallback": fallback}
    assert_exact_method("sam-decoding", tiny(), tiny(blur=0.05), options)


def documents_in(path, model):
    text, decode = read_index(str(path), 257).tokens.tolist(), Tokenizer(Checkpoint(model)).decode
    gaps = [-1, *(place for place, token in enumerate(text) if token == SEPARATOR)]
    return [decode(text[start + 1 : end]) for start, end in pairwise(gaps)]


def test_the_command_indexes_prompts_replies_and_whole_files(cli, tiny, tmp_path):
    chat = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": "told"}]
    rows, source, out = tmp_path / "rows.jsonl", tmp_path / "code.py", tmp_path / "index"
    rows.write_text("\n".join(map(json.dumps, [{"prompt": "ask", "answer": "said"}, {"messages": chat}])))
    source.write_text("if a:\n    b\n")
    code, printed, _ = cli("index", rows, "--model", tiny(), "--out", out, "--json")
    assert (code, json.loads(printed)) == (0, {"documents": 3, "tokens": 11, "bytes": out.stat().st_size})
    assert documents_in(out, tiny()) == ["ask", "said", "told"]
    cli("index", source, "--whole", "--model", tiny(), "--out", out)
    assert documents_in(out, tiny()) == ["if a:\n    b\n"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('{"prompt": [1, 999]}', [], "line 1: .* has no token id 999"),
        ("x" * 21, [], "over 20 tokens"),
        ("", ["--whole"], "no text"),
        ("text", ["--whole", "--column", "a"], "has no columns"),
        ("text", ["--out", "corpus.txt"], "which this command reads"),
    ],
)
def test_the_command_refuses_bad_input(cli, tiny, tmp_path, monkeypatch, text, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus_index, "MAX_TOKENS", 20)
    Path("corpus.txt").write_text(text)
    code, _, error = cli("index", "corpus.txt", "--model", tiny(), "--out", "index", *flags)
    assert code == 2 and re.search(message, error) and not Path("index").exists()


def test_an_index_for_another_model_is_refused(tiny):
    with pytest.raises(InputError, match="indexed with the tokenizer of"):
        check_index(letters_index(tiny()), Checkpoint(SMOL))
    with pytest.raises(InputError, match="holds token id 67"):
        read_index(letters_index(tiny()), 60)
    with pytest.raises(InputError, match="no corpus index at"):
        Decoder(DecoderConfig(tiny(), "sam-decoding", options={"corpus": "nowhere"}))


def test_a_damaged_index_is_refused(tiny, tmp_path):
    good, bad = Path(letters_index(tiny())), tmp_path / "index"
    with safe_open(good, "np") as file:
        [(key, about)] = file.metadata().items()
    index, data = read_index(str(good), 257), good.read_bytes()
    looped = replace(index, links=index.links.clip(1))

    def saved(arrays, **changes):
        save_file(arrays, bad, {key: json.dumps(json.loads(about) | changes)})
        return bad.read_bytes()

    for contents, message in [
        (data[:-9], "cut short"),
        (data[:-4] + b"\1\0\0\0", "damaged"),
        ((Path(tiny()) / "model.safetensors").read_bytes(), "not a corpus index"),
        (saved(load_file(good), version=2), "format version 2"),
        (saved({"tokens": index.tokens}), "not a corpus index"),
        (saved(vars(looped), hash=corpus_index._hash(looped)), "damaged"),
    ]:
        bad.write_bytes(contents)
        with pytest.raises(InputError, match=message):
            read_index(str(bad), 257)


def test_a_sweep_finds_the_index_beside_its_file_and_knows_it_by_its_contents(tiny, tmp_path, sweep_file):
    def fingerprint(name, document):
        write_index(tmp_path / name, [document], Checkpoint(tiny()))
        settings = {"model": tiny(), "method": "sam-decoding", "options": {"corpus": name}}
        sweep = read_sweep(sweep_file(decoder=settings, methods=["sam-decoding"]))
        assert sweep.space["sam-decoding"]["corpus"].choices == (str(tmp_path / name),)
        return sweep_fingerprint(sweep, decoder("plain", tiny()))

    assert fingerprint("one", [1, 2]) == fingerprint("two", [1, 2]) != fingerprint("one", [1, 3])
