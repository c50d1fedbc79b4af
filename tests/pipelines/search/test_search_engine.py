"""The search engine: faults, limits, and the conversion of steps between tokenizers."""

import random
import weakref

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from outrider import LLM, InputError, OutriderError
from outrider.actors.handle import WorkerDiedError
from outrider.pipelines.search.engine import SearchEngine
from outrider.pipelines.search.generator import GeneratorInfo
from outrider.pipelines.search.request_state import SearchRequestState
from outrider.pipelines.search.search import Search
from outrider.platform.text.detokenizer import IncrementalDetokenizer
from tests.support.decoders import PROMPTS, decoder, params, replies, run
from tests.support.search import REWARDS, STEPS, assert_nothing_held, guided

DEEP = {"num_hidden_layers": 5}


@pytest.mark.parametrize(
    ("owner", "name"), [(Search, "__init__"), (SearchRequestState, "finish_step"), (SearchRequestState, "finish_score")]
)
def test_a_fault_in_one_search_spares_the_others(tiny, monkeypatch, owner, name):
    made, real, faults = guided("best-of-n", tiny(), n=2), getattr(owner, name), [KeyError("a fault")]

    def once_faulty(*args):
        if faults:
            raise faults.pop()
        return real(*args)

    monkeypatch.setattr(owner, name, once_faulty)
    failed, spared = made.results([(PROMPTS[1], params(max_tokens=length)) for length in (2, 8)])
    assert "a fault" in str(failed) and len(spared.token_ids) == 8
    assert_nothing_held(made)


def test_an_engine_that_dies_for_good_is_named_to_every_request(tiny, monkeypatch):
    made = guided("best-of-n", tiny(), n=2, max_batch=1)

    def die(seconds):
        raise WorkerDiedError("target", "The target died.")

    def give_up(error):
        raise OutriderError("No device is left.")

    with monkeypatch.context() as patch:
        patch.setattr(made.executor, "advance", die)
        patch.setattr(made.executor, "recover", give_up)
        results = list(made.results([(prompt, params()) for prompt in PROMPTS]))
    assert ["The target died." in str(each) and "No device" in str(each) for each in results] == [True] * 3
    assert not made.client.is_open


def test_a_reply_ends_where_a_cache_that_only_its_worker_knew_is_full(tiny, monkeypatch):
    cramped = {"settings": {"cache_tokens": 70}, "beams": 1, "branches": 1}
    launcher = guided("reward-beam", tiny(), **cramped).launcher
    monkeypatch.setattr(launcher, "max_model_len", 256)
    [output] = run(guided("reward-beam", tiny(), **cramped), PROMPTS[:1], max_tokens=100, logit_bias=STEPS)
    assert (len(PROMPTS[0]) + len(output.token_ids), output.finish_reason) == (70, "length")


def test_nothing_spins_while_the_next_request_is_not_yet_due(tiny, monkeypatch):
    made, step, steps = guided("best-of-n", tiny(), n=1), SearchEngine._step, []
    monkeypatch.setattr(SearchEngine, "_step", lambda engine: steps.append(step(engine)))
    pieces = list(made.stream([(PROMPTS[1], params(max_tokens=1))] * 2, output_interval_s=0.3, delays=[0, 0.3]))
    assert len(pieces) == 2 and len(steps) < 10


def test_dropped_paths_are_freed_while_the_search_goes_on(tiny, monkeypatch):
    add_step, alive, counts = Search.add_step, weakref.WeakSet(), []

    def counted(*args):
        alive.add(path := add_step(*args))
        counts.append(len(alive))
        return path

    monkeypatch.setattr(Search, "add_step", counted)
    run(guided("beam-patience", tiny()), PROMPTS[1:2], max_tokens=32)
    assert len(counts) > 200 and max(counts) < 40


def test_a_step_does_not_spell_the_earlier_ones_token_by_token(tiny, monkeypatch):
    push, pushed = IncrementalDetokenizer.push, []
    monkeypatch.setattr(
        IncrementalDetokenizer, "push", lambda stream, token: pushed.append(token) or push(stream, token)
    )
    run(guided("beam-patience", tiny(), beams=1), PROMPTS[1:2], max_tokens=40, logit_bias=STEPS)
    assert len(pushed) <= 3 * 40


def test_text_taken_at_once_is_the_text_taken_token_by_token():
    words, rng = [b"a", b"b", b" ab", b"", b"\n", "é".encode(), b"\xc3", b"\xa9"], random.Random(0)

    def decode(ids):
        return b"".join(words[id] for id in ids).decode(errors="replace")

    for _ in range(500):
        ids, cut = rng.choices(range(rng.choice([6, 8])), k=24), rng.randrange(2, 24)
        slow, fast = (IncrementalDetokenizer(decode, ids[:2], ["b\na", "aaéb", "\n\n\n"]) for _ in range(2))
        pieces = [slow.push(id) if not slow.stopped else "" for id in ids[2:]]
        assert fast.extend(ids[2:cut]) == "".join(pieces[: cut - 2])
        assert [fast.push(id) if not fast.stopped else "" for id in ids[cut:]] == pieces[cut - 2 :]
        assert (fast.flush(), fast.stopped) == (slow.flush(), slow.stopped)


def test_a_step_that_is_encoded_again_gains_no_space():
    backend = Backend(models.BPE({token: id for id, token in enumerate("▁\nab")}, []))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])

    class SentencePiece:
        decode = backend.decode

        def encode(self, text, special_tokens):
            return backend.encode(text).ids

    reader, source = GeneratorInfo(None, SentencePiece(), 9), GeneratorInfo(None, None, 9, shares_ids=False)
    for text in ("ab", " ab", "\nb", ""):
        assert backend.decode([2, *reader.retokenize([0], text, source, ended=False)]) == f"a{text}"


def test_votes_refuse_a_negative_weight(tiny):
    with pytest.raises(InputError, match="at least 0"):
        run(guided("self-consistency", tiny(), reward="brevity", n=2, votes="reward"), max_tokens=2)


@pytest.mark.parametrize(("method", "warns"), [("plain", True), ("self-consistency", True), ("best-of-n", False)])
def test_a_reward_that_goes_unused_draws_a_warning(tiny, caplog, method, warns):
    options = {} if method == "plain" else {"speculation": "plain"}
    with LLM(tiny(), method=method, options=options, reward=f"{REWARDS}:share_of_a", threads=1):
        assert ("does not use the reward" in caplog.text) == warns


def test_a_search_runs_on_a_split_target(tiny):
    sampling = {"temperature": 1, "logit_bias": STEPS}
    split = guided("reward-beam", tiny(**DEEP), settings={"pipeline_parallel": 3}, beams=1, branches=1)
    assert replies(run(split, **sampling)) == replies(run(decoder("plain", tiny(**DEEP)), **sampling))
