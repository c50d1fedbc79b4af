"""Learn2PD's filter, its end-of-text prediction, and its fit."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save

from outrider import LLM
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.parts import BranchOutput
from outrider.pipelines.diffusion.plan import CanvasOptions
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models.predictors.commit_filter import FILE_NAME, filter_bytes
from outrider.platform.tasks import solves
from outrider.tuning.denoiser.oracle import write_oracle
from outrider.tuning.training.data import TrainingText, prompt_key, run_jobs
from outrider.tuning.training.tasks.learn2pd import open_denoiser
from tests.support.decoders import decoder, params, run, total
from tests.support.denoisers import MASK_ID, random_filter, write_filter
from tests.support.diffusion import (
    END,
    PROMPTS,
    A,
    ReferenceDenoiser,
    decoded_tokens,
    make_canvas,
    make_part,
    make_proposals,
    model,
    open_blocks,
)

model = model


def test_the_filter_reads_the_whole_block_and_the_best_goes_too(tmp_path):
    """This filter passes a position whose left neighbour is above 0.5 + logit(0.96) / 20 = 0.659."""
    commit = make_part("commit", "learned", filter=write_filter(tmp_path, np.eye(4), 0, 20 * np.eye(4, k=-1), -10))

    def kept(*probabilities):
        commit.observe(BranchOutput(seen := make_proposals(make_canvas("____"), probabilities)))
        own = seen.masked_in(on := make_canvas("a___"), range(2, 6))
        return (own.positions[commit(on, own, own.probability)] - 2).tolist()

    assert kept(0.67, 0.1, 0.2, 0.3) == [1, 3]
    assert kept(0.65, 0.1, 0.2, 0.3) == [3]
    assert kept(0.1, 0.9, 0.7, 0.1) == [1, 2, 3]


@pytest.mark.parametrize("family", ["llada", "dream", "sdar"])
def test_filtered_decoding_is_the_literal_loop(model, family, tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 4)).requires_grad_(False)
    network[0].weight *= 50
    (tmp_path / FILE_NAME).write_bytes(filter_bytes({k: v.numpy() for k, v in network.state_dict().items()}, ""))
    literal = ReferenceDenoiser(model(family), prompt := list(range(40, 48)))
    ids, rounds = literal.canvas, 0
    while None in ids:
        p, rounds = literal.probs(ids).max(1), rounds + 1
        block = [at for at in range(len(ids)) if literal.block(at) == literal.block(ids.index(None))]
        passed = network(p.values[block].float()).sigmoid() > 0.6
        best = max((at for at in block if ids[at] is None), key=lambda at: p.values[at])
        chosen = [at for at, passes in zip(block, passed, strict=True) if ids[at] is None and (passes or at == best)]
        ids = [int(p.indices[at]) if at in chosen else token for at, token in enumerate(ids)]
    options = {"filter": str(tmp_path), "filter_threshold": 0.6, "block_size": 4, "blocks": "sequential"}
    [output] = run(decoder("learn2pd", model(family), options=options), [prompt])
    assert output.token_ids == ids[8:] and 6 < output.stats.target_passes == rounds < 24


def test_the_canvas_is_cut_after_the_likeliest_end_or_a_committed_one_and_opens_if_none_came():
    blocks = make_part("blocks", "truncated", 12)
    frame = blocks.advance(make_canvas("_" * 12))

    def after(ends, picture):
        on, places = make_canvas("_" * 12), range(frame.end - 2)
        own = make_proposals(on, [ends.get(at, 0.99) for at in places], [END if at in ends else A for at in places])
        assert blocks.revise(frame, on, own) == frame
        own = blocks.advance(make_canvas(picture.ljust(12, "_")))
        return *open_blocks(own), own.end - 2

    assert after({}, "") == ((0, 4), 12)
    assert after({5: 0.3, 9: 0.6, 11: 0.5}, "a") == ((0, 4), 10)
    assert after({}, "aa") == ((0, 4), 10)
    assert after({2: 0.3, 7: 0.6}, "a_a") == ((0, 3), 3)
    assert after({}, "aaa") == ((0, 4), 12)


@pytest.mark.parametrize("cache", ["none", "dual"])
def test_the_cut_spares_the_padding(tmp_path, cache):
    folder, prompt, outputs = write_oracle(tmp_path), "shuffle a b c d e f =", []
    options = {"cache": cache, "block_size": 4}
    for blocks in ("sequential", "truncated"):
        with LLM(folder, method="fast-dllm", options=options | {"blocks": blocks}, threads=1) as llm:
            outputs += llm.generate(prompt, params(ignore_eos=False))
    assert solves(prompt, outputs[1].text) and outputs[1].text == outputs[0].text
    assert outputs[1].stats.positions < 0.9 * outputs[0].stats.positions


def test_teacher_forcing_commits_what_agrees_with_the_plain_reply(model):
    denoiser, plan = open_denoiser(DecoderConfig(model(), "plain", threads=1), CanvasOptions(block_size=4))
    reply, key = decoded_tokens(model(), "plain", {"block_size": 4})[0], prompt_key(PROMPTS[0], params().max_tokens)
    plan.texts[key] = TrainingText(key, text := PROMPTS[0] + reply, len(PROMPTS[0]))
    with denoiser:
        assert [forced.reply for forced, _ in run_jobs(denoiser, {key: (PROMPTS[0], params())})] == [reply]
    literal = ReferenceDenoiser(model(), PROMPTS[0])
    ids = literal.canvas
    for features, final, asked in plan.examples[key]:
        p, start = literal.probs(ids).max(1), 6 + 4 * literal.block(ids.index(None))
        block = range(start, start + 4)
        assert features == pytest.approx(p.values[block].numpy(), abs=1e-4)
        assert asked.tolist() == [ids[at] is None for at in block]
        assert final.tolist() == [ids[at] is None and p.indices[at] == text[at] for at in block]
        chosen = start + np.flatnonzero(final) if final.any() else [start + (features * asked).argmax()]
        ids = [text[at] if at in chosen else token for at, token in enumerate(ids)]
    assert ids == text and len(plan.examples[key]) < 24 and MASK_ID not in reply


@pytest.mark.slow
def test_a_fitted_filter_solves_the_oracles_tasks_in_fewer_rounds(cli, tmp_path):
    oracle, out = Path(write_oracle(tmp_path / "oracle")), tmp_path / "fit"
    rows = [json.loads(line) for line in (oracle / "prompts.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["category"] in ("sort", "shuffle")]
    (tmp_path / "some.jsonl").write_text("\n".join(map(json.dumps, rows[:24])))
    flags = ["--model", oracle, "--prompts", tmp_path / "some.jsonl", "--out", out, "--threads", 1, "--json"]
    flags += ["--set", "steps=300", "--set", "learning_rate=0.03", "--temperature", 1]
    code, printed, _ = cli("train", "learn2pd", *flags, "--set", "block_size=4")
    metrics = json.loads(printed)["metrics"]
    assert code == 0 and metrics["held_out/precision"] > 0.95 > metrics["held_out/final_share"]
    prompts = [row["prompt"] for row in rows[24:32]]
    with LLM.from_config(out / "decoder.yaml") as llm:
        outputs = llm.generate(prompts, params(ignore_eos=False, max_tokens=16))
    assert all(solves(prompt, output.text) for prompt, output in zip(prompts, outputs, strict=True))
    assert total(outputs, "target_passes") < 0.8 * sum(len(output.token_ids) for output in outputs)
    code, _, message = cli("train", "learn2pd", *flags, "--set", "block_size=8")
    assert code == 2 and "differs in its options" in message


def test_a_causal_model_has_no_filter(cli, tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a\nb\n")
    code, _, message = cli("train", "learn2pd", "--model", tiny(), "--prompts", prompts, "--out", tmp_path / "fit")
    assert code == 2 and "not a diffusion model" in message


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "There is no filter"),
        (b"text", "damaged"),
        (save({"a": np.zeros(1)}), "is not a filter"),
        (save({"a": np.zeros(1)}, {"format": "outrider-commit-filter", "version": "2"}), "format version 2"),
        (filter_bytes({"0.bias": np.zeros(4)}, ""), "misshapen"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused(model, tmp_path, contents, message):
    if contents:
        (tmp_path / FILE_NAME).write_bytes(contents)
    with pytest.raises(InputError, match=message):
        Decoder(DecoderConfig(model(), "learn2pd", options={"filter": str(tmp_path)}))


def test_a_filter_beside_its_decoder_file_is_found_and_must_fit_the_blocks(model, tmp_path):
    random_filter(tmp_path / "fit", 4)
    (tmp_path / "decoder.yaml").write_text(f"model: {model()}\nmethod: learn2pd\noptions: {{filter: fit}}")
    with pytest.raises(InputError, match=r"fitted to blocks of 4\. Set block_size=4"):
        LLM.from_config(tmp_path / "decoder.yaml")
