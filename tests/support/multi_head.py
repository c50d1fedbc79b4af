"""Random heads in each published layout, and their logits worked out in plain torch from transformers' states."""

import json
import math
from functools import cache

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel

WIDTH, TOKENS = 64, 257


@cache
def transformers_model(target):
    return AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)


def final_states(target, tokens):
    return transformers_model(target).model(torch.tensor([tokens])).last_hidden_state[0]


def random(*shape):
    return 0.15 * torch.randn(shape)


def linear(name, outputs, inputs, bias=True):
    return {f"{name}.weight": random(outputs, inputs)} | ({f"{name}.bias": random(outputs)} if bias else {})


def apply(tensors, name, x):
    return functional.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))


def save(folder, config, file, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)
    return str(folder)


def medusa(folder, target, layout):
    """Each builder returns the folder, and a function from the committed tokens and a drafted path to logits."""
    block = "blocks.{}.layers.{}" if layout.startswith("vllm") else "{}.{}.linear"
    lm_head_name = {"vllm": "lm_heads.{}", "vllm-shared": "lm_head", "vllm-cut": "lm_heads.{}"}.get(layout, "{}.2")
    ids, tensors = torch.randperm(TOKENS)[:200], {}
    for head in range(3):
        for layer in range(2):
            tensors |= linear(block.format(head, layer), WIDTH, WIDTH, bias=layout != "vllm")
        if layout != "legacy":
            tensors |= linear(
                lm_head_name.format(head), len(ids) if layout == "vllm-cut" else TOKENS, WIDTH, bias=False
            )

    def logits(tokens, path):
        x = final_states(target, tokens)[-2]
        for layer in range(2):
            x = x + functional.silu(apply(tensors, block.format(len(path), layer), x))
        scores = (
            transformers_model(target).lm_head(x)
            if layout == "legacy"
            else apply(tensors, lm_head_name.format(len(path)), x)
        )
        return torch.full((TOKENS,), -math.inf).index_copy(0, ids, scores) if layout == "vllm-cut" else scores

    miscounted, vllm = {"medusa_num_heads": 2, "medusa_num_layers": 2}, {"model_type": "medusa"}
    whole = {f"medusa_head.{name}": tensor for name, tensor in tensors.items()} | transformers_model(
        target
    ).state_dict()
    files = {
        "authors": (miscounted, "medusa_lm_head.pt", tensors),
        "legacy": (miscounted, "medusa_lm_head.safetensors", tensors),
        "whole": (miscounted | {"model_type": "llama"}, "pytorch_model.bin", whole),
        "vllm": (vllm, "model.safetensors", {f"medusa_heads.{name}": tensor for name, tensor in tensors.items()}),
        "vllm-shared": (vllm | {"original_lm_head": True}, "model.safetensors", tensors),
        "vllm-cut": (vllm | {"truncated_vocab_size": len(ids)}, "model.safetensors", tensors | {"token_map": ids}),
    }
    return save(folder, *files[layout]), logits


def hydra(folder, target, layout):
    prefixed, grounded = layout == "prefix", layout != "ungrounded"
    indices, lm_head_name = ((1, 3), "hydra_lm_head.{}.1") if prefixed else ((0, 1), "hydra_lm_head.{}")
    table = transformers_model(target).model.embed_tokens.weight
    tensors, prefix = {"input_embed_fn.weight": table}, None
    for head in range(3):
        first, second = (f"hydra_mlp.{head}.{index}" for index in indices)
        tensors |= linear(f"{first}.linear", WIDTH, (head + 2 if grounded else 1) * WIDTH)
        tensors |= linear(f"{first}.res_connection", WIDTH, (head + 2) * WIDTH) if grounded else {}
        tensors |= linear(f"{second}.linear", WIDTH, WIDTH) | linear(lm_head_name.format(head), TOKENS, WIDTH)
    if prefixed:
        prefix = LlamaModel(LlamaConfig.from_pretrained(target, num_hidden_layers=1)).requires_grad_(False)
        for weight in prefix.parameters():
            weight += random(*weight.shape) if weight.ndim == 1 else 0
        tensors |= {f"prefix_embeding_layer.{name}": tensor for name, tensor in prefix.state_dict().items()}

    def logits(tokens, path):
        states = final_states(target, tokens)
        x = (prefix(inputs_embeds=states[None]).last_hidden_state[0] if prefix else states)[-2]
        x = torch.cat((x, *table[[tokens[-1], *path]])) if grounded else x
        first, second = (f"hydra_mlp.{len(path)}.{index}" for index in indices)
        skipped = apply(tensors, f"{first}.res_connection", x) if grounded else x
        x = skipped + functional.silu(apply(tensors, f"{first}.linear", x))
        return apply(
            tensors, lm_head_name.format(len(path)), x + functional.silu(apply(tensors, f"{second}.linear", x))
        )

    config = {"hydra_num_heads": 3, "hydra_num_layers": 2, "grounded_heads": grounded, "base_model_name_or_path": "big"}
    config["hydra_head_arch"] = "prefix-mlp" if prefixed else "mlp"
    return save(folder, config, "hydra_lm_head.pt", tensors), logits


def mlp_speculator(folder, target, layout):
    tied, inner, tensors = layout == "tied", 48, {}
    for stage in range(3):
        tensors |= linear(f"proj.{stage}", inner, inner if stage else WIDTH, bias=False) if stage < 3 - tied else {}
        if not (tied and stage):
            tensors |= {f"ln.{stage}.weight": 1 + random(inner), f"ln.{stage}.bias": random(inner)}
            tensors |= {f"{table}.{stage}.weight": random(TOKENS, inner) for table in ("emb", "head")}

    def logits(tokens, path):
        x, kept = final_states(target, tokens)[-2], 0.5 ** (0.5 / 3)
        x = functional.rms_norm(x, (WIDTH,), eps=1e-6) / 2**0.5 if tied else x
        for stage, token in enumerate([tokens[-1], *path]):
            own, projection = (0, min(stage, 1)) if tied else (stage, stage)
            embedded = tensors[f"emb.{own}.weight"][token] * math.sqrt(1 - kept**2) * math.sqrt(inner / 2)
            x = functional.rms_norm(kept * apply(tensors, f"proj.{projection}", x) + embedded, (inner,), eps=1e-6)
            x = functional.gelu(x * tensors[f"ln.{own}.weight"] + tensors[f"ln.{own}.bias"])
        return apply(tensors, f"head.{own}", x)

    config = {"model_type": "mlp_speculator", "inner_dim": inner, "tie_weights": tied, "scale_input": tied}
    return save(folder, config, "model.safetensors", {f"speculator.{k}": t for k, t in tensors.items()}), logits


def kangaroo(folder, target, layout):
    """A Llama whose MLP adds nothing is the adapter."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "rms_norm_eps": 1e-3}
    adapter = LlamaModel(LlamaConfig(**sizes, vocab_size=3, intermediate_size=8)).requires_grad_(False)
    for name, weight in adapter.named_parameters():
        weight.copy_(0 if "mlp" in name else (weight.ndim == 1) + random(*weight.shape))
    tensors = {k: t for k, t in adapter.state_dict().items() if not any(w in k for w in ("mlp", "post", "embed"))}
    stated = {"exit_layer": 1} if layout == "stated" else {}

    def logits(tokens, path):
        states = transformers_model(target)(torch.tensor([[*tokens, *path]]), output_hidden_states=True).hidden_states
        return transformers_model(target).lm_head(adapter(inputs_embeds=states[stated.get("exit_layer", 2)])[0][0, -1])

    return save(folder, {"model_type": "llama", **sizes, **stated}, "pytorch_model.bin", tensors), logits


LAYOUTS = {
    "medusa": (medusa, ["authors", "legacy", "whole", "vllm", "vllm-shared", "vllm-cut"]),
    "hydra": (hydra, ["prefix", "grounded", "ungrounded"]),
    "mlp-speculator": (mlp_speculator, ["untied", "tied"]),
    "kangaroo": (kangaroo, ["authors", "stated"]),
}


def random_head(method, folder, target, layout=None):
    make, layouts = LAYOUTS[method]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make(folder / method, target, layout or layouts[0])
