"""Short ways to load a model and to run the one model operation on it."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from outrider.platform.backends.cpu.weight_packing import BFLOAT16_INPUTS
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.segments import OutputSpec, Segment, tree_mask

# The formats of a plain tensor in C.
FORMATS = ["float32", "bfloat16", "float16", "int16", "int8", "int5", "int4", BFLOAT16_INPUTS]
ODD = {"hidden_size": 40, "head_dim": 24, "intermediate_size": 50}
PARENTS = [-1, 0, 0, 1, 2, 2, 3, -1, 7, 6, 9, 10, 11]


def load(name, backend="auto", layers=None, format="float32", threads=1, capacity=256, kv_cache_dtype=None):
    """The KV cache of the C back end is float32 by default. The other back ends keep it in the weights' type."""
    quantised = format in ("int8", "int5", "int4")
    config = DecoderConfig(
        name,
        backend=backend,
        device="cpu",
        dtype="float32" if quantised else "bfloat16" if format == "int16" else format.split()[0],
        activations={BFLOAT16_INPUTS: "bfloat16", "int16": "int16"}.get(format, "float32"),
        quantization={"target": format} if quantised else {},
        threads=threads,
        cache_tokens=capacity,
    )
    checkpoint = Checkpoint(name)
    default = "float32" if plan_model(checkpoint, config, "target").backend == "c" else "auto"
    config = replace(config, kv_cache_dtype=kv_cache_dtype or default)
    return load_model(checkpoint, plan_model(checkpoint, config, "target"), layers)


def load_stages(name, ends, **settings):
    return [load(name, layers=range(start, end), **settings) for start, end in pairwise([0, *ends])]


def ids(values):
    return np.array(values, np.int32)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(257, size=count).tolist()


def every_row(count, **more):
    return OutputSpec(rows=range(count), logits=True, **more)


def chain(tokens, start=0, slots=None, **fields):
    """The segment of `tokens[start:]`, after the others. By default a token's slot is its position."""
    slots, end = ids(range(len(tokens)) if slots is None else slots), len(tokens)
    fields.setdefault("output_spec", every_row(end - start))
    return Segment(tokens[start:], range(start, end), slots[start:end], slots[:start], **fields)


def tree(tokens, parents, context, slots, **fields):
    mask = tree_mask(parents)
    fields.setdefault("output_spec", every_row(len(tokens)))
    return Segment(tokens, ids(len(context) + mask.sum(1) - 1), ids(slots), ids(context), attention_mask=mask, **fields)


def paths(tokens, parents):
    """For each row of a tree, the tokens from its root down to it."""
    return [ids(tokens)[row].tolist() for row in tree_mask(parents)]


def logits(model, segment):
    return model.run([segment])[0].logits


def chunked(model, tokens, ends, slots=None):
    starts = [0, *ends]
    return torch.cat([logits(model, chain(tokens[:end], starts[i], slots)) for i, end in enumerate(ends)])


def through(stages, segment):
    """The last stage's readout. Each other stage hands every row on, by way of numpy as between actors."""
    for stage in stages[:-1]:
        [handed] = stage.run([replace(segment, output_spec=OutputSpec(rows=range(len(segment)), hidden_states=True))])
        assert handed.logits is None and handed.hidden_states.dtype == torch.float32
        segment = replace(segment, input_hidden_states=torch.from_numpy(handed.hidden_states.numpy().copy()))
    return stages[-1].run([segment])[0]


def original(name, **settings):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **settings).requires_grad_(False)


def original_logits(module, tokens):
    return module(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
