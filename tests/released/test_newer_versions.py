"""Every stored format has a version, and one from a later release is refused by it and left as it is."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.released.command_line import run
from tests.released.storage import RELEASES

RELEASE, NEWER = RELEASES[0], 987
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
VERSION_KEYS = ("version", "outrider_format")


def decode(name):
    return f"generate {EXPECTED['decoders'][name]['flags']}"


def train(name):
    return EXPECTED["trainings"][name]["command"]


COMMANDS = {  # by the file that is given a newer version
    "decoder.yaml": decode("decoder file"),
    "sweep.yaml": EXPECTED["sweeps"]["sweep"],
    "profile.json": EXPECTED["sweeps"]["predicted-sweep"],
    "corpus.index": decode("corpus index"),
    "results/sweep/study.journal": EXPECTED["sweeps"]["sweep"],
    "results/bench/results.json": "report results/bench",
    "results/medusa/experiment.yaml": train("medusa"),
    "results/medusa/text.jsonl": train("medusa"),
    "results/medusa/runs/*/checkpoint.pt": train("medusa"),
    "results/medusa/runs/*/metrics.jsonl": train("medusa"),
    "results/medusa/config.json": decode("medusa"),
    "results/hydra/config.json": decode("hydra"),
    "results/mlp-speculator/config.json": decode("mlp-speculator"),
    "results/kangaroo/config.json": decode("kangaroo"),
    "results/eagle3/head/config.json": decode("eagle3"),
    "results/my-head/head/config.json": decode("my-head"),
    "results/spd/module.pt": decode("spd"),
    "results/specbranch/predictor.safetensors": decode("specbranch"),
    "results/specdec-plus-plus/critic.safetensors": decode("specdec-plus-plus"),
    "results/learn2pd/filter.safetensors": decode("learn2pd"),
    "results/draft-vocab-trimming/*.safetensors": decode("draft-vocab-trimming"),
    "results/denoiser/config.json": decode("denoiser"),
    "results/denoiser/runs/*/checkpoint.pt": train("denoiser"),
    "results/oracle/config.json": decode("oracle"),
    "results/prm/config.json": decode("prm"),
    "results/prm/labels.jsonl": train("prm"),
}


def with_newer_version(text):
    """Changes the last version in the text, which in an oracle's config is the oracle's and not the denoiser's."""
    *_, last = re.finditer(rf'\b(?:{"|".join(VERSION_KEYS)})\\?"?: ?"?(1)\b', text)
    return f"{text[: last.start(1)]}{NEWER}{text[last.end(1) :]}"


def raise_version(path):
    if path.suffix == ".pt":
        stored = torch.load(path)
        values, key = (stored["config"], "outrider_format") if "config" in stored else (stored, "version")
        assert values[key] == 1
        values[key] = NEWER
        torch.save(stored, path)
    elif path.suffix in (".safetensors", ".index"):
        with safe_open(path, "pt") as file:
            metadata = json.loads(with_newer_version(json.dumps(file.metadata())))
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)
    else:
        path.write_text(with_newer_version(path.read_text()))


@pytest.mark.parametrize("pattern", COMMANDS)
def test_a_newer_version_is_refused_and_kept(restored, pattern):
    restored(RELEASE, *re.findall(r"results/([\w-]+)", pattern))
    [path] = Path().glob(pattern)
    raise_version(path)
    newer = path.read_bytes()

    completed = run(COMMANDS[pattern])
    assert completed.status == 2
    assert re.search(rf"version {NEWER}\b", completed.stderr) and "upgrade" in completed.stderr.lower()
    assert path.read_bytes() == newer
