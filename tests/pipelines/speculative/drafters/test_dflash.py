"""DFlash drafters with random weights, against transformers' own class for them."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

from outrider.pipelines.decoder import Decoder
from outrider.platform.backends.torch.sampler import sample_logits
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import OutputSpec
from tests.support.decoders import LETTERS, PROMPTS, decoder, drafter_of, run, total
from tests.support.draft_heads import (
    assert_expansions_match,
    assert_same_drafts_on_a_prefix_hit,
    edit_config,
    randomized,
)
from tests.support.exactness import assert_exact_method

BLOCK, MASK, LAYERS = 4, 200, [2, 0]
SHAPE = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "rms_norm_eps": 1e-3}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16, "max_position_embeddings": 512}
KEPT = torch.arange(60, 250, 1)  # a reduced vocabulary
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@cache
def reference(window=None):
    kinds = {"sliding_window": window} if window else {"layer_types": ["full_attention"] * 2}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = MuseGlimmerAssistantConfig(
        **SHAPE, **kinds, **ids, block_size=BLOCK, mask_token_id=MASK, target_layer_ids=LAYERS
    )
    return randomized(MuseGlimmerAssistantModel(config))


def write(folder, layout="authors", extra=None):
    tensors = {
        key.replace("encoder.output_norm_enc", "hidden_norm").removeprefix("encoder."): value
        for key, value in reference().state_dict().items()
    }
    layers = SHAPE | {"model_type": "qwen3", "vocab_size": 257, "rope_theta": 500000.0}
    if layout == "authors":
        own = {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": LAYERS}, "num_target_layers": 4}
        config = layers | own | {"architectures": ["DFlashDraftModel"], "block_size": BLOCK}
    else:
        config = {"speculators_model_type": "dflash", "transformer_layer_config": layers, "block_size": BLOCK}
        config |= {"mask_token_id": MASK, "aux_hidden_state_layer_ids": [3, 1], "draft_vocab_size": len(KEPT)}
    save_file(tensors | (extra or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def logits_of(target, drafter, head=None, causal=False):
    model = AutoModelForCausalLM.from_pretrained(target)

    @cache
    def block(tokens):
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        context = torch.cat([states[layer + 1] for layer in LAYERS], -1)
        masks = model.get_input_embeddings()(torch.tensor([[tokens[-1], *[MASK] * (BLOCK - 1)]]))
        ahead = torch.arange(len(tokens) - 1 + BLOCK) - torch.arange(BLOCK)[:, None] - (len(tokens) - 1)
        seen = (ahead <= 0) if causal else torch.ones_like(ahead, dtype=bool)
        kinds = {"full_attention": seen[None, None], "sliding_attention": (seen & (ahead.abs() <= 5))[None, None]}
        return (head or model.lm_head)(drafter(masks, context, kinds, use_cache=False).last_hidden_state[0, 1:])

    return lambda tokens, path: block(tuple(tokens))[len(path)] if len(path) < BLOCK - 1 else None


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(num_hidden_layers=4)


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_the_authors_layout_gives_the_logits_of_transformers(target, tmp_path, backend):
    assert_expansions_match(logits_of(target, reference()), target, write(tmp_path), 2, backend=backend)


def test_transformers_own_layout_has_windows(target, tmp_path):
    reference(5).save_pretrained(tmp_path)
    assert_expansions_match(logits_of(target, reference(5)), target, str(tmp_path), 2)


def test_a_causal_block(target, tmp_path):
    edit_config(draft := write(tmp_path), is_causal=True)
    assert_expansions_match(logits_of(target, reference(), causal=True), target, draft, 2)


def test_the_speculators_layout_has_its_own_reduced_head(target, tmp_path):
    weight = randomized(torch.nn.Linear(64, len(KEPT), bias=False)).weight.detach()
    draft = write(tmp_path, "speculators", {"lm_head.weight": weight, "d2t": KEPT - torch.arange(len(KEPT))})

    def head(rows):
        return torch.full((len(rows), 257), -torch.inf).index_copy(1, KEPT, rows @ weight.T)

    assert_expansions_match(logits_of(target, reference(), head), target, draft, 2)


def test_dflash_runs_natively_beside_a_target_of_transformers(tiny, tmp_path):
    target, draft = tiny("qwen3_moe", num_hidden_layers=4, tie_word_embeddings=True, **EXPERTS), write(tmp_path)
    assert_expansions_match(logits_of(target, reference()), target, draft, 2)
    loaded = decoder("dflash", target, draft, prefill_chunk=7).model_info
    assert (loaded["target"].backend, loaded["draft"].backend) == ("transformers", "c")


@pytest.mark.parametrize("penalty", [0.0, 1.5])
def test_a_round_is_one_pass_sampled_as_the_target_would_at_each_position(target, tmp_path, penalty):
    made, expected = decoder("dflash", target, write(tmp_path)), logits_of(target, reference())
    drafter, rounds = drafter_of(made), []
    draft = drafter.draft
    drafter.draft = lambda own: rounds.append((own[0].sampler, [*own[0].tokens], *draft(own))) or [rounds[-1][2]]
    outputs = run(made, PROMPTS[:1], max_tokens=8, logit_bias=LETTERS, temperature=1, frequency_penalty=penalty)
    assert len(rounds[0][2].tokens) == BLOCK - 1
    assert total(outputs, "draft_tokens") == BLOCK * sum(bool(tree.tokens) for *_, tree in rounds)
    for sampler, tokens, tree in rounds:
        for path, token in zip(tree.paths(), tree.tokens, strict=False):
            output_spec = OutputSpec([0], [sampler.metadata(tokens, path)])
            assert sample_logits(expected(tokens, path).detach()[None], output_spec).tokens == [[token]]


def test_dflash_keeps_the_contract(target, tmp_path):
    assert_exact_method("dflash", target, write(tmp_path))


def test_a_prefix_hit_leaves_the_drafts_unchanged(target, tmp_path):
    assert_same_drafts_on_a_prefix_hit("dflash", target, write(tmp_path))


def test_a_long_prompt_is_written_in_pieces_under_auto(target, tmp_path):
    made, prompt = decoder("auto", target, write(tmp_path), prefill_chunk=150), [7 * i % 256 for i in range(400)]
    expander, seen = drafter_of(made).expander, []
    expand = expander.expand
    expander.expand = lambda own, num_candidates: (
        seen.append(([*next(iter(own)).tokens], expand(own, num_candidates))) or seen[-1][1]
    )
    run(made, [prompt], max_tokens=8)
    tokens, probs = seen[0]
    best = next(own for node, own in probs.items() if not node.parent)
    expected = logits_of(target, reference())(tokens, ()).softmax(0)
    assert list(best.values()) == pytest.approx(expected[list(best)].tolist(), rel=1e-3)


def test_a_config_that_names_no_layers_gets_the_authors_choice(tiny, tmp_path):
    edit_config(draft := write(tmp_path), dflash_config={"mask_token_id": MASK}, num_target_layers=8)
    made = Decoder(DecoderConfig(tiny(num_hidden_layers=8), "dflash", draft))
    assert made.head.checkpoint.settings.aux_layers == (2, 6)  # the outputs of layers 1 and 5


@pytest.mark.parametrize(
    ("changes", "extra", "cause"),
    [
        ({"hidden_size": 128}, {}, "hidden_size 128"),
        ({"num_target_layers": 36}, {}, "num_target_layers 36"),
        ({"vocab_size": 151936}, {}, "vocab_size 151936"),
        ({"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 4]}}, {}, "each target layer is out of"),
        ({"dflash_config": {"mask_token_id": 257, "target_layer_ids": LAYERS}}, {}, "mask_token_id is out of"),
        ({"dflash_config": {"target_layer_ids": LAYERS}}, {}, "lacks 'mask_token_id'"),
        ({"dflash_config": {"projector_type": "domino"}}, {}, "sets projector_type"),
        ({"dflash_config": "yes"}, {}, "cannot be read"),
        ({"block_size": 10**9}, {}, "block_size is out of"),
        ({"sample_from_anchor": True}, {}, "sets sample_from_anchor"),
        ({"speculators_model_type": "dflash2"}, {}, "sets speculators_model_type"),
        ({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}, {}, "layer_types"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({"num_hidden_layers": 3}, {}, "Tensor layers.2.input_layernorm.weight .* is missing"),
        ({"draft_vocab_size": 100}, {"d2t": torch.arange(100) * 2}, "Tensor d2t .* ascending"),
        ({"draft_vocab_size": 2}, {"d2t": torch.tensor([5, 0])}, "Tensor d2t .* ascending"),
        ({}, {"markov_head.weight": torch.ones(1)}, "Tensor markov_head.weight .* not implemented"),
        ({}, {"fc.weight": torch.ones(64, 64)}, r"Tensor fc.weight .* shape \(64, 64\)"),
    ],
)
def test_a_misfit_or_a_variant_is_refused_by_name(target, tmp_path, changes, extra, cause):
    edit_config(draft := write(tmp_path, extra=extra), **changes)
    with pytest.raises(InputError, match=cause):
        Decoder(DecoderConfig(target, "dflash", draft)).check_weights(with_draft=True)
