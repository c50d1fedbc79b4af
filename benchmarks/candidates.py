"""The time to sample several candidates for one prompt, against one, and against transformers' num_return_sequences."""

import time
from functools import partial
from statistics import median

import torch
from common import parser, report_progress, save
from transformers import AutoModelForCausalLM

from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import BUILT_IN, load_prompts
from outrider.platform.sampling.params import SamplingParams


def time_outrider(decoder: Decoder, n: int, job: tuple[list[int], SamplingParams]) -> float:
    """Times self-consistency, which needs no scorer, so that both sides only generate."""
    decoder.start(options={"n": n, "speculation": "plain"})
    start = time.perf_counter()
    decoder.outputs([job])
    return time.perf_counter() - start


def time_transformers(model: torch.nn.Module, n: int, job: tuple[list[int], SamplingParams]) -> float:
    (ids, params), start = job, time.perf_counter()
    lengths = {"min_new_tokens": params.max_tokens, "max_new_tokens": params.max_tokens}
    model.generate(torch.tensor([ids]), do_sample=True, temperature=0.8, top_k=0, num_return_sequences=n, **lengths)
    return time.perf_counter() - start


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--n", type=int, default=8, help="the number of candidates")
    flags.add_argument("--max-tokens", type=int, default=48, help="tokens in each candidate")
    flags.add_argument("--prompts", type=int, default=2, help="how many of the built-in prompts to use")
    flags.add_argument(
        "--dtypes", nargs="*", default=["float32", "bfloat16"], help="the data types in which to run transformers"
    )
    args = flags.parse_args()
    params = SamplingParams(max_tokens=args.max_tokens, temperature=0.8, ignore_eos=True, seed=0)
    with Decoder(DecoderConfig(args.model, "self-consistency")) as decoder:
        contenders = {f"outrider, {n}": partial(time_outrider, decoder, n) for n in (1, args.n)}
        for dtype in args.dtypes:
            model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, dtype))
            contenders[f"transformers in {dtype}, {args.n}"] = partial(time_transformers, model, args.n)
        jobs = [decoder.make_job(prompt, params) for prompt in load_prompts(BUILT_IN)[: args.prompts]]
        for run in contenders.values():
            run((jobs[0][0][:2], SamplingParams(max_tokens=2, temperature=0.8)))
        seconds = {name: [] for name in contenders}
        for turn, job in enumerate(jobs):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                report_progress(name, turn, len(jobs))
                seconds[name].append(contenders[name](job))
    save(args.out, {"seconds": seconds, "prompt_tokens": [len(ids) for ids, _ in jobs]})
    one, many = (median(seconds[f"outrider, {n}"]) for n in (1, args.n))
    rows = [[name, *(f"{median(own) / unit:.2f}" for unit in (1, one, many))] for name, own in seconds.items()]
    terminal.show_table(["", "seconds", "against our one", f"against our {args.n}"], rows)


if __name__ == "__main__":
    main()
