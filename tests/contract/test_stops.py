"""Under every method, a reply ends exactly where plain decoding's does: at a cap, a stop string or an end token."""

import json
import shutil
from pathlib import Path

import pytest

from outrider.platform.core.errors import InputError
from outrider.platform.prompts import Prompt
from tests.support.decoders import (
    FEW_PROMPTS,
    FEW_TOKENS,
    LETTERS,
    PROMPTS,
    assert_nothing_held,
    decoder,
    params,
    plain_outputs,
    replies,
    run,
    total,
)

PROMPT = PROMPTS[0]
SAMPLING = {"temperature": 1, "logit_bias": LETTERS}


def test_a_cap_at_every_offset(method, tiny):
    [whole] = run(decoder("plain", tiny(**FEW_TOKENS)), FEW_PROMPTS[:1], temperature=1)
    made, outputs = decoder(method.name, tiny(**FEW_TOKENS), tiny(**FEW_TOKENS)), []
    for cap in range(1, 25):
        outputs += run(made, FEW_PROMPTS[:1], max_tokens=cap, logprobs=0, temperature=1)
        assert replies(outputs[-1:]) == [(whole.token_ids[:cap], whole.text[:cap], "length")]
        assert len(outputs[-1].logprobs) == cap
    assert bool(total(outputs, "accepted")) == bool(method.has_drafter)
    assert_nothing_held(made)


def test_a_stop_string_at_every_offset(method, tiny):
    [whole] = run(decoder("plain", tiny(**FEW_TOKENS)), FEW_PROMPTS[:1], temperature=1)
    made, cut_in_a_block = decoder(method.name, tiny(**FEW_TOKENS), tiny(**FEW_TOKENS)), False
    run(made, FEW_PROMPTS[:1], temperature=1)  # so that a drafter that learns has blocks to offer
    for end in range(1, 25):
        stop = whole.text[max(0, end - 6) : end]
        at = whole.text.index(stop)
        pieces = [
            piece for _, piece in made.stream([(FEW_PROMPTS[0], params(stop=["zz", stop], logprobs=0, temperature=1))])
        ]
        output = pieces[-1].output
        assert replies([output]) == [(whole.token_ids[: at + len(stop)], whole.text[:at], "stop")]
        assert "".join(piece.text for piece in pieces) == output.text
        assert [id for piece in pieces for id in piece.token_ids] == output.token_ids
        assert output.stats.accepted < len(output.logprobs) == len(output.token_ids)
        cut_in_a_block |= output.stats.target_passes + output.stats.accepted > len(output.token_ids)
    assert cut_in_a_block == bool(method.has_drafter)
    assert_nothing_held(made)


def test_a_stop_string_in_the_prompt_does_not_count(method, tiny):
    made = decoder(method.name, tiny(), tiny())
    stops = ["xy", "ya", "yb", "yc", "yd"]
    [output] = run(made, [made.tokenizer.encode("xy")], stop=stops, **SAMPLING)
    assert (len(output.text), output.finish_reason) == (24, "length")


@pytest.fixture(scope="module")
def three_ends(tiny, tmp_path_factory):
    """The tokenizer ends on 256, the config on 70, and the generation config on 71 too."""
    folder = Path(shutil.copytree(tiny(), tmp_path_factory.mktemp("ends") / "model"))
    for name, ids in (("config.json", 70), ("generation_config.json", [71])):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"eos_token_id": ids}))
    return str(folder)


@pytest.mark.parametrize("end", [256, 70, 71])
def test_every_declared_end_token_ends_the_reply(method, tiny, three_ends, end):
    jobs = [(PROMPT, {"temperature": 2, "logit_bias": LETTERS | {end: 49.0}, "seed": seed}) for seed in range(8)]
    wholes = decoder("plain", three_ends).outputs([(prompt, params(**own)) for prompt, own in jobs])
    assert all(len(whole.token_ids) == 24 for whole in wholes)
    made = decoder(method.name, three_ends, tiny(blur=0.3), max_batch=1)
    outputs = made.outputs([(prompt, params(ignore_eos=False, **own)) for prompt, own in jobs])
    assert any(output.finish_reason == "stop" for output in outputs)
    for whole, output in zip(wholes, outputs, strict=True):
        at = [*whole.token_ids, end].index(end)
        assert replies([output]) == [(whole.token_ids[: at + 1], whole.text[:at], "stop" if at < 24 else "length")]


def test_lengths_around_max_model_len(method, tiny):
    model = tiny(max_position_embeddings=32)
    prompts = [PROMPT[:length] for length in range(22, 32)]
    expected = run(decoder("plain", model), prompts, **SAMPLING)
    assert [len(output.token_ids) for output in expected] == list(range(10, 0, -1))
    made = decoder(method.name, model, model, max_batch=1)
    assert replies(run(made, prompts, **SAMPLING)) == replies(expected)
    for length in (32, 33):
        with pytest.raises(InputError, match=f"maximum context length is 32 tokens.* {length} tokens"):
            made.make_job(Prompt(0, "", token_ids=PROMPT[:length]), params())
        with pytest.raises(InputError, match=f"maximum context length is 32 tokens.* {length} tokens"):
            run(made, [PROMPT[:length]])
    assert_nothing_held(made)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_draft_models_short_max_model_len_only_ends_the_drafting(model_method, tiny, family):
    expected = replies(plain_outputs(tiny(family)))
    made = decoder(model_method.name, tiny(family), tiny(family, max_position_embeddings=16))
    outputs = run(made)
    assert replies(outputs) == expected
    assert total(outputs, "drafted")
    assert_nothing_held(made)
