"""Has a release write one example of each stored format, into a folder beside this script that is named for it.

Run it with the Python in which that release is installed: `RELEASE/.venv/bin/python tests/released/write_examples.py`.
"""

import hashlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

from command_line import flags_of, output_of, replies_of
from storage import PLACEHOLDER, fill_hub_cache, store

COMMANDS = "generate bench verify tune serve profile report eval train check methods new index"
PLUGIN_KINDS = ("drafter", "shape", "rule", "diffusion", "search", "head")

# Some commands name a model by its folder and some by a hub id, since a release identifies the two differently.
LOCAL, HUB = "--model models/target", "--model example/target"
TEXT = "--prompts prompts.jsonl --max-tokens 12"
HEAD = f"{TEXT} --set epochs=30 --set learning_rate=0.02"
TRAININGS = {  # by the name of the folder in results/
    "medusa": f"medusa {LOCAL} {HEAD} --set heads=2",
    "hydra": f"hydra {HUB} {HEAD} --set heads=2",
    "mlp-speculator": f"mlp-speculator {HUB} {HEAD} --set heads=2",
    "kangaroo": f"kangaroo {HUB} {HEAD} --set exit_layer=1",
    "eagle": f"eagle {HUB} {HEAD}",
    "eagle3": f"eagle3 {LOCAL} {HEAD} --set anchors=[0,1,2]",
    "spd": f"spd {HUB} {TEXT} --set epochs=4 --set learning_rate=0.01 --set stages=2",
    "my-head": f"my-head --plugin plugins/my_head.py {LOCAL} {HEAD}",
    "draft": f"draft {LOCAL} --draft models/draft {TEXT} --temperature 0.5 --seed 3"
    " --set epochs=6 --set learning_rate=0.003 --set precision=float32",
    "specdec-plus-plus": f"specdec-plus-plus {HUB} --draft example/draft {TEXT}",
    "judge-decoding": f"judge-decoding {HUB} --draft example/draft {TEXT} --temperature 1.5 --seed 1",
    "specbranch": f"specbranch {HUB} --draft example/draft {TEXT}",
    "self-speculative": f"self-speculative {HUB} {TEXT} --set trials=2 --set tokens=16",
    "draft-vocab-trimming": f"draft-vocab-trimming {HUB} --draft example/draft {TEXT} --set size=16",
    "learn2pd": "learn2pd --model example/denoiser --prompts prompts.jsonl --max-tokens 8 --set steps=50"
    " --set batch=16",
    "denoiser": "denoiser --set layers=1 --set width=16 --set steps=150 --set batch=16 --set learning_rate=0.02"
    " --set tasks=[copy]",
    "converted": f"denoiser --model models/draft {TEXT} --set steps=8 --set learning_rate=0.003",
    "prm": f"prm {HUB} --prompts prompts.jsonl --max-tokens 5 --temperature 1.5 --set 'separator=\"\\n\"'"
    " --set layers=1 --set depth=2 --set solutions=2 --set rollouts=2 --set epochs=4 --set learning_rate=0.01",
}
KILLED = ("medusa", "denoiser", "prm")  # which are also stored as a kill leaves them, in results/NAME-killed
SWEEPS = {
    "sweep": "tune sweep.yaml --out results/sweep",
    "predicted-sweep": "tune predicted-sweep.yaml --out results/predicted-sweep",
}
BENCH = f"bench {LOCAL} --draft models/draft --methods speculative {TEXT} --limit 2 --threads 1 --out results/bench"
_TARGET, _ORACLE = f"{LOCAL} --prompts decode.jsonl", "--config results/oracle/decoder.yaml --prompts denoise.jsonl"
DECODERS = {  # the flags of `generate`, beside those for the decoder file of each training
    "plain": f"{_TARGET} --method plain",
    "decoder file": "--config decoder.yaml --prompts decode.jsonl",
    "sweep": "--config results/sweep/best.yaml --prompts decode.jsonl",
    "draft": "--config results/draft/decoder.yaml --method speculative --prompts decode.jsonl",
    "draft-vocab-trimming": f"{_TARGET} --method speculative --draft models/draft"
    " --draft-vocabulary results/draft-vocab-trimming",
    "learn2pd": "--config results/learn2pd/decoder.yaml --set filter_threshold=0.3 --prompts decode.jsonl",
    "corpus index": f"{_TARGET} --method sam-decoding --set corpus=corpus.index",
    "oracle": f"{_ORACLE} --method fast-dllm",
    "my-drafter": f"{_TARGET} --plugin plugins/my_drafter.py --method my-drafter",
    "my-shape": f"{_TARGET} --plugin plugins/my_shape.py --method my-shape --draft models/draft",
    "my-rule": f"{_TARGET} --plugin plugins/my_rule.py --method my-rule --draft models/draft --set margin=4",
    "my-search": f"{_TARGET} --plugin plugins/my_search.py --method my-search --set speculation=plain --seed 1",
    "my-diffusion": f"{_ORACLE} --plugin plugins/my_diffusion.py --method my-diffusion",
    "denoiser": "--config results/denoiser/decoder.yaml --method fast-dllm --set confidence=leftmost"
    " --prompts denoise.jsonl",
    "prm": "--config results/prm/decoder.yaml --method best-of-n --set speculation=plain --seed 1"
    " --prompts decode.jsonl",
}

FILES = {
    "decoder.yaml": """\
version: 1
model: models/target
draft: models/draft
draft_vocabulary: 250
method: speculative
options: {draft_length: 3, min_confidence: 0.0}
plugins: [plugins/my_drafter.py]
placement: local
devices: 1
tensor_parallel: 1
pipeline_parallel: 1
actor_timeout_s: 15
autoscale_timeout_s: 300
device: cpu
backend: auto
dtype: float32
quantization: {draft: none}
activations: float32
batch_invariant: false
chat_template_kwargs: {enable_thinking: false}
threads: 1
cache_tokens: 1024
max_batch: 8
prefill_chunk: 16
""",
    "sweep.yaml": """\
version: 1
name: counting
decoder: {model: models/target, draft: models/draft, threads: 1}
plugins: [plugins/my_drafter.py]
methods: [speculative, my-drafter]
space:
  draft_length: {low: 1, high: 8}
  speculative: {min_confidence: [0.0, 0.2]}
prompts: prompts.jsonl
raw: false
limit: 4
sampling: {max_tokens: 12}
concurrency: 1
objective: tokens_per_pass
constraints: {identical: 1.0}
max_score_loss: 0.01
trials: 3
minutes: 600
prune: true
replay: true
engine: outrider
workers: 1
repeats: 1
seed: 0
log_text: false
""",
    "predicted-sweep.yaml": """\
decoder: {model: example/target, draft: example/draft, threads: 1}
methods: [speculative]
prompts: requests.jsonl
sampling: {max_tokens: 12}
profile: profile.json
trials: 2
repeats: 1
""",
}


def count_from(first: int, length: int) -> list[str]:
    return [str((first + step) % 10) for step in range(length)]


def write_inputs() -> None:
    """The files that a user writes by hand."""
    rows = {
        "prompts.jsonl": [
            {"id": f"p{n}", "category": ("even", "odd")[n % 2], "prompt": f"from {n}", "reference": str(n + 2)}
            for n in range(6)
        ],
        "requests.jsonl": [
            {"messages": [{"role": "user", "content": f"from {n}"}], "temperature": 0.5, "seed": n, "max_tokens": 10}
            for n in range(4)
        ],
        "corpus.jsonl": [{"prompt": "\n".join(count_from(0, 20))}],
        "decode.jsonl": [
            {"prompt": "from 1", "temperature": 0, "max_tokens": 16},
            {"prompt": "from 4", "temperature": 1.2, "seed": 1, "max_tokens": 16},
        ],
        "denoise.jsonl": [
            {"prompt": "copy c a d b e f g h =", "temperature": 0, "max_tokens": 16},
            {"prompt": "shuffle c a d b e f =", "temperature": 1, "seed": 1, "max_tokens": 16},
        ],
    }
    for name, text in FILES.items():
        Path(name).write_text(text)
    for name, own in rows.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in own))


def write_model(folder: str, layers: int, steps: int, **settings: object) -> None:
    """A Llama with a token for each byte, fitted for a few steps to count, so that drafts of it are often accepted."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.content }}{% endfor %}:"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<end>", chat_template=template)

    torch.manual_seed(layers)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256, "tie_word_embeddings": True}
    model = LlamaForCausalLM(LlamaConfig(**shape | tokens | settings, num_hidden_layers=layers, initializer_range=0.2))
    optimizer, rng = torch.optim.AdamW(model.parameters(), 0.01), random.Random(0)
    for _ in range(steps):
        texts = []
        for first in range(10):
            digits = [digit if rng.random() < 0.9 else rng.choice("0123456789") for digit in count_from(first, 9)]
            texts.append(f"from {first}:" + "\n".join(digits))
        ids = torch.tensor(tokenizer(texts).input_ids)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@contextmanager
def recorded_path_hashes(working_folder: Path) -> Iterator[list[str]]:
    """Collects each text with the working folder's path in it that is hashed inside the block."""
    hashed, sha256 = [], hashlib.sha256

    def recording(data: bytes = b"", **settings: bool):
        if bytes(working_folder) in bytes(data):
            text = data.decode().replace(str(working_folder), PLACEHOLDER)
            hashed.extend({text} - {*hashed})
        return sha256(data, **settings)

    with mock.patch("hashlib.sha256", recording):
        yield hashed


def _run_until_killed(command: str, file_name: str, writes: int) -> None:
    monotonic, count = time.monotonic, 0

    def on_event(event: str, arguments: tuple) -> None:
        nonlocal count
        if event == "open" and file_name in str(arguments[0]) and arguments[1] in ("a", "w"):
            count += 1
            if count == writes:
                os.kill(os.getpid(), signal.SIGKILL)

    if writes > 2:  # an hour passes two steps before the kill, so that a training saves a checkpoint there
        time.monotonic = lambda: monotonic() + 3600 * (count >= writes - 2)
    sys.addaudithook(on_event)
    output_of(command)


def run_until_killed(command: str, file_name: str, writes: int = 1) -> None:
    """Runs a command in another process, and kills that as it opens the named file for the last of so many writes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mlflow", "transformers.models.llama.modeling_llama"])
    process = context.Process(target=_run_until_killed, args=(command, file_name, writes))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL, command


def write_trainings() -> dict[str, dict]:
    """Records each folder's command, and what an unbroken run of that command prints."""
    import torch

    records = {}
    for name, arguments in TRAININGS.items():
        print("train", name, file=sys.stderr)
        command = f"train {arguments} --threads 1 --json --out results/{name}"
        printed = json.loads(output_of(command))
        records[name] = {"command": command, "steps": printed["steps"], "metrics": printed["metrics"]}
        records[name]["decoder_file"] = os.path.relpath(printed["decoder_file"])
        if name in KILLED:
            run_until_killed(f"{command}-killed", "metrics.jsonl", writes=printed["steps"] - 1)
            [checkpoint] = Path(f"results/{name}-killed").glob("runs/*/checkpoint.pt")
            records[name]["killed_checkpoint_step"] = torch.load(checkpoint)["step"]
    shutil.rmtree("results/specbranch/runs")  # 400 kB, at any size of model
    return records


def write_examples(hub_cache: Path) -> dict:
    """Fills the current folder, and returns what the tests compare with."""
    write_inputs()
    write_model("models/target", layers=3, steps=400)
    write_model("models/draft", layers=1, steps=150)
    denoising = {"version": 1, "mask_id": 257, "attention": "full", "shifted": True, "block_size": 4}
    write_model("models/denoiser", layers=1, steps=150, vocab_size=258, outrider_denoiser=denoising)
    fill_hub_cache(Path(), hub_cache)

    for kind in PLUGIN_KINDS:
        output_of(f"new my-{kind} --kind {kind} --out plugins")
    output_of(f"index corpus.jsonl {HUB} --out corpus.index")
    output_of(f"profile {HUB} --draft example/draft --threads 1 --out profile.json")
    output_of("train oracle --out results/oracle")
    trainings = write_trainings()
    output_of(BENCH)
    output_of(SWEEPS["sweep"])
    run_until_killed(SWEEPS["predicted-sweep"], "trials.parquet")  # after its trials, and before its finalists

    decoders = {name: f"--config {own['decoder_file']} --prompts decode.jsonl" for name, own in trainings.items()}
    replies = {name: {"flags": flags, "replies": replies_of(flags)} for name, flags in (decoders | DECODERS).items()}
    return {"trainings": trainings, "sweeps": SWEEPS, "bench": BENCH, "decoders": replies}


def public_names() -> dict:
    import outrider
    import outrider.parts

    methods = json.loads(output_of("methods --json"))
    return {
        "modules": {module.__name__: " ".join(module.__all__) for module in (outrider, outrider.parts)},
        "flags": {command: " ".join(sorted(flags_of(command))) for command in COMMANDS.split()},
        "methods": {
            method["name"]: {"aliases": " ".join(method["aliases"]), "options": " ".join(method["options"])}
            for method in methods
        },
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        working_folder, hub_cache = Path(scratch, "project").resolve(), Path(scratch, "hub")
        working_folder.mkdir()
        os.environ.update(HF_HUB_CACHE=str(hub_cache), HF_HUB_OFFLINE="1", OUTRIDER_CACHE=f"{scratch}/cache")
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", OMP_NUM_THREADS="1", RAY_worker_niceness="0")
        release = Path(__file__).resolve().with_name(output_of("--version").strip())
        if release.exists():
            sys.exit(f"{release} exists. The examples of a release are written once, and never changed.")
        names = public_names()
        with chdir(working_folder), recorded_path_hashes(working_folder) as hashed:
            expected = write_examples(hub_cache)
        store(working_folder, release, hashed)
    for name, values in {"expected.json": expected, "names.json": names}.items():
        (release / name).write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    main()
