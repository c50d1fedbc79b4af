"""Times the dual cache against an uncached transformers loop, on random weights and with the same commits per round."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import save
from transformers import AutoConfig, AutoModelForCausalLM

from outrider import LLM, SamplingParams


def uncached_loop(
    model: torch.nn.Module, prompt: list[int], mask_id: int, args: argparse.Namespace, rounds: int
) -> float:
    """Seconds a round. Every round is a pass over the whole canvas, with the head applied only to the open block."""
    canvas = torch.tensor([[*prompt, *[mask_id] * args.tokens]])
    sees_all = torch.zeros(1, 1, canvas.shape[1], canvas.shape[1], dtype=model.dtype)
    start = time.perf_counter()
    for _ in range(rounds):
        first = len(prompt) + (int((canvas[0] == mask_id).nonzero()[0]) - len(prompt)) // args.block * args.block
        block = torch.arange(first, min(first + args.block, canvas.shape[1]))
        logits = model(canvas, attention_mask=sees_all, use_cache=False, logits_to_keep=block).logits[0].float()
        confidence, tokens = logits.index_fill(1, torch.tensor(mask_id), -torch.inf).softmax(1).max(1)
        chosen = confidence.masked_fill(canvas[0, block] != mask_id, -1).topk(args.per_round).indices
        canvas[0, block[chosen]] = tokens[chosen]
    return (time.perf_counter() - start) / rounds


@torch.no_grad()
def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    flags.add_argument("--shape", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a model whose config is used")
    flags.add_argument("--prompt", type=int, default=64, help="tokens in the prompt")
    flags.add_argument("--tokens", type=int, default=256, help="tokens in the reply")
    flags.add_argument("--block", type=int, default=32, help="tokens in a block")
    flags.add_argument("--per-round", type=int, default=1, help="tokens committed in a round; must divide the block")
    flags.add_argument("--peer-rounds", type=int, help="time only this many of transformers' equally long rounds")
    flags.add_argument("--out", type=Path, help="a JSON file for the figures")
    args = flags.parse_args()
    config, rounds = AutoConfig.from_pretrained(args.shape), args.tokens // args.per_round
    mask_id, prompt = config.vocab_size - 1, list(range(10, 10 + args.prompt))
    config.outrider_denoiser = {"version": 1, "mask_id": mask_id, "attention": "full"}
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    options = {"block_size": args.block, "commit": "quota", "tokens_per_round": args.per_round}
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with LLM(folder, method="fast-dllm", options=options) as llm:
            llm.generate([prompt], SamplingParams(max_tokens=2))
            [output] = llm.generate([prompt], SamplingParams(max_tokens=args.tokens, ignore_eos=True))
    if output.stats.target_passes != rounds:
        raise SystemExit(f"outrider took {output.stats.target_passes} rounds, not {rounds}.")
    probes = {
        dtype: min(uncached_loop(model.to(dtype), prompt, mask_id, args, 1) for _ in range(2))
        for dtype in (torch.bfloat16, torch.float32)
    }
    dtype = min(probes, key=probes.__getitem__)
    theirs = rounds * uncached_loop(model.to(dtype), prompt, mask_id, args, args.peer_rounds or rounds)
    ours = output.stats.prefill_s + output.stats.decode_s
    print(f"{rounds} rounds: outrider {ours:.1f} s, transformers in {dtype} {theirs:.1f} s, {theirs / ours:.2f} times")
    save(args.out, {"outrider_s": ours, "transformers_s": theirs, "dtype": str(dtype), "settings": str(args)})


if __name__ == "__main__":
    main()
