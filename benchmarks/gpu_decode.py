"""The GPU benchmark's decoding, through each engine's own API: outrider, transformers, and vLLM if it is there.

Every rate leaves out the prompt. It is that of the tokens by which a long reply exceeds a short one, or, for
transformers, which has no prefix cache, that of its steps after the first few.
"""

import gc
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from common import report_progress
from gpu_shapes import Bench, Rows, Shape
from transformers import AutoModelForCausalLM, LogitsProcessorList

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.workers.spec import ModelInfo
from outrider.platform.config import DecoderConfig
from outrider.platform.sampling.params import SamplingParams

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], object]
Rates = list[float | None]  # for each load, in tokens a second. None if it does not fit

_SHORT = 2
_TRANSFORMERS_MAX_TOKENS = 1 << 17  # in a load, since transformers prefills all its prompts in one pass
_AUTO_MAX_TOKENS = 1 << 16  # in a load, which keeps the prefill short
# vLLM would report its use, and look for this machine's address by way of a public one.
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


def decode(bench: Bench) -> Rows:
    ours, loaded = _outrider(bench)
    _free()
    peers = {"transformers": _transformers(bench)}
    _free()
    if bench.device == "cuda" and importlib.util.find_spec("vllm"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # it never gives memory back
            try:
                peers["vLLM"] = process.submit(_vllm, bench, loaded.cache_tokens).result()
            except Exception as error:
                print(f"vLLM failed, and is left out: {error!r}")
    rows = []
    for index, ((requests, context), rate) in enumerate(zip(bench.shape.loads, ours, strict=True)):
        step_bytes = loaded.weight_bytes + requests * (context + bench.shape.tokens / 2) * loaded.slot_bytes
        roofline = requests * bench.bytes_per_s / step_bytes
        row = {
            "requests": requests,
            "context": context,
            "tokens/s": rate,
            "% of roofline": _ratio(rate, roofline / 100),
        }
        for name, rates in peers.items():
            row |= {name: rates[index], f"x {name}": _ratio(rate, rates[index])}
        rows.append(row)
    return rows


def auto(bench: Bench) -> Rows:
    """What `auto` costs when no draft can be right: random weights sample almost uniformly from the vocabulary."""
    with Decoder(DecoderConfig(bench.folder, **bench.settings)) as decoder:
        rates = {}
        for method in ("plain", "auto"):
            decoder.start(method=method)
            rates[method] = _rates(bench, method, partial(_rate, partial(_generate, decoder, 1.0)), _AUTO_MAX_TOKENS)
    return [
        {"requests": requests, "context": context, "plain": plain, "auto": own, "x plain": _ratio(own, plain)}
        for (requests, context), plain, own in zip(bench.shape.loads, *rates.values(), strict=True)
        if plain
    ]


def _generate(decoder: Decoder, temperature: float, prompts: Prompts, count: int) -> object:
    params = SamplingParams(max_tokens=count, temperature=temperature, ignore_eos=True)
    return decoder.outputs([(prompt, params) for prompt in prompts])


def _outrider(bench: Bench) -> tuple[Rates, ModelInfo]:
    with Decoder(DecoderConfig(bench.folder, "plain", **bench.settings)) as decoder:
        decoder.start()
        print((loaded := decoder.model_info["target"]).description)
        rate = partial(_rate, partial(_generate, decoder, 0.0))
        return _rates(bench, "outrider", rate, loaded.cache_tokens), loaded


def _transformers(bench: Bench) -> Rates:
    model = AutoModelForCausalLM.from_pretrained(bench.folder, dtype=bench.dtype).to(bench.device)

    def rate(prompts: Prompts, shape: Shape) -> float:
        ids, count, times = torch.tensor(prompts, device=bench.device), _SHORT + 1 + max(shape.tokens // 4, 1), []

        def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())  # `generate` itself waits for the device in each step
            return scores

        greedy = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), logits_processor=LogitsProcessorList([note_time]), **greedy
        )
        return len(prompts) / float(np.median(np.diff(times[_SHORT:])))

    return _rates(bench, "transformers", rate, _TRANSFORMERS_MAX_TOKENS)


def _vllm(bench: Bench, max_tokens: int) -> Rates:
    os.environ.update(_PRIVATE)
    import vllm

    settings = {"max_model_len": bench.max_model_len, "max_num_seqs": bench.settings["max_batch"]}
    engine = vllm.LLM(bench.folder, skip_tokenizer_init=True, enable_prefix_caching=True, **settings)

    def generate(prompts: Prompts, count: int) -> object:
        params = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    return _rates(bench, "vLLM", partial(_rate, generate), max_tokens)


def _rates(bench: Bench, engine: str, rate: Callable[[Prompts, Shape], float | None], max_tokens: int) -> Rates:
    shape, rates = bench.shape, Rates()
    for index, (requests, context) in enumerate(shape.loads):
        report_progress(f"{engine}: {requests} requests of {context} tokens", index + 1, len(shape.loads))
        prompts = np.random.default_rng(index).integers(shape.vocab_size, size=(requests, context)).tolist()
        fits = requests * (context + _SHORT + shape.tokens) <= max_tokens
        try:
            rates.append(rate(prompts, shape) if fits else None)
        except torch.OutOfMemoryError:
            rates.append(None)
    return rates


def _rate(generate: Generate, prompts: Prompts, shape: Shape) -> float | None:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(prompts, count)
        return time.perf_counter() - start

    rounds = [(seconds(_SHORT), seconds(_SHORT + shape.tokens)) for _ in range(1 + shape.repeats)]
    short, long = np.median(rounds[1:], 0).tolist()  # the first round captures graphs, and fills any prefix cache
    return len(prompts) * shape.tokens / (long - short) if long > short else None


def _ratio(ours: float | None, theirs: float | None) -> float | None:
    return ours / theirs if ours and theirs else None


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
