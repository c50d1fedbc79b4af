"""Tiny random reward models in each published layout, and their rewards as transformers computes them."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from outrider.platform.config import DecoderConfig
from outrider.platform.models.reward.formats import save_process_model
from outrider.platform.models.reward.model_scorers import plan_scorer
from outrider.platform.models.reward.scorer import ScorerSettings

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n\n{% endif %}"
)
PLUS, MINUS, TAG = 648, 387, 12902  # as Math-Shepherd publishes them


def scorer(reward, settings=None, **config):
    config = DecoderConfig("target", reward=str(reward), **{"threads": 1} | config)
    return plan_scorer(config, ScorerSettings(**settings or {})).load()


def variant(source, folder, head=None, headless=False, **settings):
    """Copies a checkpoint, adding random tensors of the shapes in `head`, and `settings` to its config."""
    shutil.copytree(source, folder)
    generator, weights = torch.Generator().manual_seed(1), load_file(folder / "model.safetensors")
    weights |= {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in (head or {}).items()}
    if headless:
        del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def build_all(tiny, root):
    qwen = tiny("qwen2", vocab_size=272)
    mlp = {"score.0.weight": (64, 64), "score.0.bias": (64,), "score.2.weight": (2, 64), "score.2.bias": (2,)}
    value = {"v_head.summary.weight": (1, 64), "v_head.summary.bias": (1,)}
    remote = {"auto_map": {"AutoConfig": "absent.Config", "AutoModel": "absent.Model"}}
    made = {
        "qwen-prm": variant(qwen, root / "a", mlp, True, architectures=["Qwen2ForProcessRewardModel"], **remote),
        "skywork": variant(qwen, root / "b", value, architectures=["Qwen2ForRewardModel"], **remote),
        "rlhflow": variant(tiny(), root / "Llama3.1-8B-PRM-Deepseek-Data"),
        "math-shepherd": variant(tiny("mistral", vocab_size=TAG + 1), root / "math-shepherd-mistral-7b-prm"),
        "own": root / "own",
        "own, not native": root / "own-gpt2",
    }
    tokenizer = AutoTokenizer.from_pretrained(made["qwen-prm"])
    tokenizer.add_tokens(["<extra_0>"], special_tokens=True)
    tokenizer.save_pretrained(made["qwen-prm"])
    _sentencepiece().save_pretrained(made["math-shepherd"])
    for name, source in (("own", tiny(tie_word_embeddings=True)), ("own, not native", tiny("gpt2"))):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            save_process_model(made[name], model, torch.nn.Linear(64, 1), tokenizer)
    return made


def _sentencepiece():
    """A tokenizer like Mistral's, which adds a BOS and a leading space, with Math-Shepherd's three ids."""
    placed = {PLUS: "▁+", MINUS: "▁-", TAG: "▁ки"}
    others = iter(["<unk>", "<s>", "▁", "\n", "к", "и", "▁к", *map(chr, range(33, 127))])
    vocabulary = {placed.get(id) or next(others, f"<{id}>"): id for id in range(TAG + 1)}
    merges = [("▁", "+"), ("▁", "-"), ("▁", "к"), ("▁к", "и")]
    inner = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", unk_token="<unk>")


@torch.no_grad()
def expected(format, folder, problem, steps):
    """The rewards as each model's card computes them: one pass over the whole text, read at each marker."""
    tokenizer, weights = AutoTokenizer.from_pretrained(folder), load_file(Path(folder) / "model.safetensors")

    def run(auto_class, ids):
        return auto_class.from_pretrained(folder, trust_remote_code=False)(torch.tensor([ids]))[0][0]

    def linear(name, rows):
        return rows @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def chat(*turns):
        messages = [{"role": role, "content": content} for role, content in turns]
        return tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False)

    if format == "qwen-prm":
        system = "Please reason step by step, and put your final answer within \\boxed{}."
        ids = chat(("system", system), ("user", problem), ("assistant", "<extra_0>".join(steps) + "<extra_0>"))
        states = run(AutoModel, ids)[torch.tensor(ids) == tokenizer.convert_tokens_to_ids("<extra_0>")]
        return linear("score.2", linear("score.0", states).relu()).softmax(-1)[:, 1].tolist()
    if format == "math-shepherd":
        ids = tokenizer.encode(f"{problem} " + " ки\n\n".join(steps) + " ки")
        return run(AutoModelForCausalLM, ids)[torch.tensor(ids) == TAG][:, [PLUS, MINUS]].softmax(-1)[:, 0].tolist()
    rewards = []
    if format == "rlhflow":
        turns, signs = [], tokenizer.convert_tokens_to_ids(["+", "-"])
        for step in (f"{problem} {steps[0]}", *steps[1:]):
            turns += [("user", step), ("assistant", "+")]
            rewards.append(run(AutoModelForCausalLM, chat(*turns))[-3, signs].softmax(-1)[0].item())
        return rewards
    ids = tokenizer.encode((tokenizer.bos_token or "") + problem + "\n")
    for step in steps:
        ids += tokenizer.encode(step) + tokenizer.encode("\n\n")[-1:]
        rewards.append(linear("v_head.summary", run(AutoModel, ids)[-1]).sigmoid().item())
    return rewards
