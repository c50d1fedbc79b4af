"""`outrider train denoiser` and `oracle`: training from scratch, and converting a causal model."""

import json
import random
import sqlite3
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from outrider import LLM, SamplingParams
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.tasks import IDS, SYMBOLS, TASKS
from outrider.tuning.training import trainer
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.tasks.denoiser import train
from outrider.tuning.training.tasks.denoiser.conversion import ConversionOptions, ConversionTask
from outrider.tuning.training.tasks.denoiser.model_files import is_held_out
from outrider.tuning.training.tasks.denoiser.scratch import ScratchOptions, ScratchTask
from outrider.tuning.training.tasks.denoiser.task import packed_logits

SMALL = {"steps": 12, "batch": 8, "layers": 1, "width": 16, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("denoiser")
    train.train_from_scratch(DecoderConfig(model="", options=SMALL, threads=1), out)
    return out


@pytest.fixture
def shared_store(monkeypatch, trained):
    """Shares one MLflow store, since making one takes seconds."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{trained / 'mlflow.db'}")


def test_a_denoiser_learns_and_tracks_its_loss_and_accuracy(trained):
    with closing(sqlite3.connect(trained / "mlflow.db")) as store:
        losses = [value for (value,) in store.execute("select value from metrics where key = 'loss' order by step")]
        keys = {key for (key,) in store.execute("select key from metrics")}
    assert losses[-1] < 0.8 * losses[0] and {"held_out/sort", "held_out/shuffle"} <= keys


def test_the_engine_reads_the_exported_denoiser(trained):
    mark = {"version": 1, "mask_id": 1, "attention": "full", "shifted": False, "grid": "prompt-block"}
    assert json.loads((trained / "config.json").read_text())["outrider_denoiser"] == mark | {
        "block_size": 4,
        "canvas": 16,
    }
    with LLM.from_config(trained / "decoder.yaml") as llm:
        [output] = llm.generate(["sort c a b ="], SamplingParams(max_tokens=16))
    assert set(output.text.split()) <= set(SYMBOLS[3:])


def test_the_exported_prompts_are_in_equal_shares_and_never_trained_on(trained):
    rows = [json.loads(line) for line in (trained / "prompts.jsonl").read_text().splitlines()]
    assert [row["category"] for row in rows] == ["copy", "reverse", "sort", "shuffle"] * 50
    assert all(is_held_out(row["prompt"]) and ("reference" in row) == (row["category"] != "shuffle") for row in rows)
    task, rng = ScratchTask(ScratchOptions(**SMALL, tasks=list(TASKS))), random.Random(0)
    for canvas, labels in (task.sample_example(rng) for _ in range(200)):
        assert not is_held_out(" ".join(SYMBOLS[token] for token in canvas.tokens[:-16]))
        assert list(canvas.rows) == [row for row, token in enumerate(canvas.tokens) if token == IDS["<mask>"]]
        assert torch.allclose(labels.sum(1), torch.ones(len(canvas.rows)))


def test_packed_texts_do_not_see_each_other():
    task, rng = ScratchTask(ScratchOptions(**SMALL | {"layers": 2})), random.Random(0)
    canvases = [task.sample_example(rng)[0] for _ in range(7)]
    alone = torch.cat([packed_logits(task.module, [canvas]) for canvas in canvases])
    assert torch.allclose(packed_logits(task.module, canvases), alone, atol=1e-5)


def test_an_interrupted_run_ends_with_the_same_weights(trained, shared_store, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    config, seen = DecoderConfig(model="", options=SMALL, threads=1), []

    def interrupt_once(doing, step, steps):
        seen.append(step)
        if step == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train.train_from_scratch(config, tmp_path, progress=interrupt_once)
    train.train_from_scratch(config, tmp_path, progress=interrupt_once)
    assert seen == list(range(1, 13))
    assert (tmp_path / "model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()


@pytest.mark.parametrize("prompt_length", [4, 6])
def test_a_conversion_trains_on_what_decoding_will_compute(tiny, prompt_length):
    """Each label's logits are those of the row before it, in a pass over the clean blocks and one noisy block."""
    text = TrainingText("", list(range(10, 23)), prompt_length)
    task = ConversionTask(ConversionOptions(), Checkpoint(tiny()), [text, text], 0, "cpu")
    canvas, labels = task.sample_example(random.Random(1))
    noisy = dict(zip(canvas.positions, canvas.tokens, strict=True))
    masked = [place for place, token in noisy.items() if token == 257]
    assert [text.tokens[place] for place in masked] == labels.tolist() and min(masked) >= prompt_length
    for place, logits in zip(masked, packed_logits(task.module, [canvas]), strict=True):
        start = place // 4 * 4
        tokens = text.tokens[:start] + [noisy[at] for at in range(start, min(start + 4, 13))]
        blocks = torch.arange(len(tokens)) // 4
        bias = torch.where(blocks[:, None] >= blocks, 0.0, -torch.inf)[None, None]
        expected = task.module(torch.tensor([tokens]), attention_mask=bias).logits[0, place - 1]
        assert torch.allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_converted_model_decodes_in_blocks(cli, tiny, shared_store, tmp_path, tied):
    source = tiny(tie_word_embeddings=tied, max_position_embeddings=4096)
    flags = ["--model", source, "--limit", 3, "--max-tokens", 9, "--set", "steps=2", "--set", "batch=2", "--threads", 1]
    code, out, _ = cli("train", "denoiser", "--out", tmp_path, *flags, "--json")
    assert code == 0 and "held_out/accuracy" in json.loads(out)["metrics"]
    spec = Checkpoint(str(tmp_path)).denoiser_spec
    assert (spec.mask_id, spec.attention, spec.shifted, spec.block_size) == (257, "block", True, 4)
    assert len(load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]) == 258
    with LLM.from_config(tmp_path / "decoder.yaml") as llm:
        [output] = llm.generate(["Hello"], SamplingParams(max_tokens=7, ignore_eos=True))
    assert len(output.token_ids) == 7 and 257 not in output.token_ids


def test_train_oracle_writes_no_weights(cli, tmp_path):
    assert cli("train", "oracle", "--out", tmp_path)[0] == 0
    assert Checkpoint(str(tmp_path)).is_oracle and not list(tmp_path.glob("*.safetensors"))


def test_bad_input_is_refused_by_name(cli, tiny, trained, tmp_path):
    out = ["--out", tmp_path / "out"]
    refusals = {
        "--limit is for converting": ["denoiser", *out, "--limit", 3],
        "Leave --set out": ["oracle", *out, "--set", "steps=3"],
        "Leave --workers out": ["denoiser", *out, "--workers", 2],
        "stepz": ["denoiser", *out, "--set", "stepz=3"],
        "srot": ["denoiser", *out, "--set", "tasks=[srot]"],
        "multiple of 8": ["denoiser", *out, "--set", "width=20"],
        "already has config.json": ["denoiser", "--out", tiny()],
        "already a diffusion model": ["denoiser", *out, "--model", trained],
    }
    for message, arguments in refusals.items():
        code, _, error = cli("train", *arguments)
        assert code == 2 and message in error
    assert not (tmp_path / "out").exists()
