"""A draft model with another tokenizer than the target's."""

from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from outrider.pipelines.speculative.drafter import Sync
from outrider.pipelines.speculative.drafters.cross_vocab import Retokenizer, encode_continuation
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.sampling.sampler import Sampler
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.worker import SweepWorker
from tests.support.decoders import LETTERS, decoder, drafter_of, params, run, total
from tests.support.exactness import assert_exact_method

METHOD = "heterogeneous-vocab-sd"
TEXT = "the cat sat  on the théâtre 🦊 mat, and then\n\nthe other cat sat there"


def learned(splitter, decoder, alphabet=()):
    backend = Backend(models.BPE())
    backend.pre_tokenizer, backend.decoder = splitter, decoder
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module")
def wordy(tiny, tmp_path_factory):
    """A model whose tokens are words."""
    bytewise, folder = pre_tokenizers.ByteLevel, tmp_path_factory.mktemp("wordy")
    (tokenizer := learned(bytewise(add_prefix_space=False), decoders.ByteLevel(), bytewise.alphabet())).save_pretrained(
        folder
    )
    AutoModelForCausalLM.from_pretrained(tiny(vocab_size=len(tokenizer))).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def mirrored(tiny, tmp_path_factory):
    """The target itself, with its bytes numbered backwards."""
    model, folder = (
        AutoModelForCausalLM.from_pretrained(tiny()).requires_grad_(False),
        tmp_path_factory.mktemp("mirror"),
    )
    for table in (model.model.embed_tokens.weight, model.lm_head.weight):
        table[:256] = table[:256].flip(0)
    model.save_pretrained(folder)
    names = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True)
    backend = Backend(models.BPE({name: id for id, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    return str(folder)


def test_a_text_that_arrives_by_the_byte_is_split_as_if_it_were_whole(tiny, wordy):
    target, drafter = Tokenizer(Checkpoint(tiny())), Tokenizer(Checkpoint(wordy))
    follow, tokens = Retokenizer(target, drafter), target.encode(TEXT)
    for count in range(1, len(tokens) + 1):
        text = TEXT.encode()[:count].decode(errors="ignore")
        assert follow(tokens[:count]) == drafter.encode(text)
        assert follow.is_mid_character == (len(text.encode()) < count)


def test_the_rest_of_a_word_gains_no_space():
    inner = learned(pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace(prepend_scheme="first"))
    tokenizer = Tokenizer(SimpleNamespace(name="", hf_tokenizer=inner, denoiser_spec=None, eos_token_ids=frozenset()))
    assert tokenizer.decode([*tokenizer.encode("the c"), *encode_continuation(tokenizer, "at sat")]) == "the cat sat"


def test_a_draft_is_the_text_that_the_drafter_would_go_on_with(tiny, wordy):
    drafter, reference = drafter_of(decoder(METHOD, tiny(), wordy)), AutoModelForCausalLM.from_pretrained(wordy)
    target, own, num_sent, drafted = Tokenizer(Checkpoint(tiny())), Tokenizer(Checkpoint(wordy)), 0, ""
    for end in range(2, 22):  # most steps change how the last word is split
        tokens, ids = target.encode(TEXT[:end]), own.encode(TEXT[:end])
        [tree] = drafter.propose([Sync(0, num_sent, tokens[num_sent:], Sampler(params(), 0, 0, 1), 99, 99)])
        for _ in range(4):
            ids.append(int(reference(torch.tensor([ids])).logits[0, -1].argmax()))
        assert target.decode(tree.tokens) == own.decode(ids[-4:]).partition("\ufffd")[0]
        num_sent, drafted = len(tokens), drafted + target.decode(tree.tokens)
    assert len(drafted) > 10


def test_shared_tokens_are_sampled_under_the_targets_noise(tiny, mirrored):
    made = decoder(METHOD, tiny(), mirrored, {"bridge": "intersection"})
    outputs = run(made, [[64, 65], [66]], temperature=2, logit_bias=dict.fromkeys(LETTERS, 500.0))
    assert total(outputs, "accepted") == total(outputs, "drafted") > 0


@pytest.mark.parametrize("bridge", ["string", "intersection"])
def test_it_keeps_the_contract(tiny, wordy, bridge):
    assert_exact_method(METHOD, tiny(), wordy, {"bridge": bridge})


def test_a_sweep_replays_it(sweep_file, tiny, wordy):
    sweep = read_sweep(sweep_file(decoder={"model": tiny(), "draft": wordy, "threads": 1}, methods=[METHOD]))
    trial = SweepWorker(sweep).run_trial(MethodConfig(METHOD, {"bridge": "intersection"}), {}).trial
    assert (trial.error, trial.basis, trial.figures["identical"]) == (None, "replayed", 1)
