"""Whether a sentiment classifier can steer a model's replies, by its own verdict and by a second judge's."""

import math
from statistics import fmean

import torch
from common import parser, report_progress, save
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from outrider import LLM, SamplingParams
from outrider.dashboards import terminal

SUBJECTS = ["The film", "This restaurant", "The hotel room", "My new phone", "The concert", "Her second novel"]
OPENINGS = [" was", " turned out to be", " is, to be honest,", " left me feeling", " started out", " is far too"]
METHODS = {"plain": {}, "best-of-n": {"n": 8}, "cards": {"max_tries": 8}}


def is_positive_by_inference(name: str, texts: list[str]) -> list[bool]:
    """A model trained for entailment, and not on SST-2, says which of two claims follows better."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    claims, entails = ["This review is positive.", "This review is negative."], model.config.label2id["entailment"]
    with torch.no_grad():
        logits = [model(**tokenizer([text] * 2, claims, return_tensors="pt", padding=True)).logits for text in texts]
    return [bool(own[0, entails] > own[1, entails]) for own in logits]


def share(verdicts: list[bool]) -> str:
    """The fraction of true verdicts, with Wilson's 95% interval."""
    p, z2 = fmean(verdicts), 1.96**2 / len(verdicts)
    middle, half = (p + z2 / 2) / (1 + z2), math.sqrt(z2 * p * (1 - p) + z2**2 / 4) / (1 + z2)
    return f"{p:.0%} ({middle - half:.0%}-{middle + half:.0%})"


def main() -> None:
    flags = parser(__doc__)
    flags.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument(
        "--reward", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english", help="the scorer"
    )
    flags.add_argument(
        "--judge", default="facebook/bart-large-mnli", help="an entailment model that judges independently"
    )
    flags.add_argument("--max-tokens", type=int, default=24, help="tokens in a reply")
    args = flags.parse_args()
    prompts = [f"A review.\n\n{subject}{opening}" for subject in SUBJECTS for opening in OPENINGS]
    sampling = [SamplingParams(max_tokens=args.max_tokens, temperature=0.8, seed=n) for n in range(len(prompts))]
    classify, results = pipeline("text-classification", args.reward), {}
    for done, (method, options) in enumerate(METHODS.items()):
        report_progress(method, done, len(METHODS))
        options = options and options | {"speculation": "plain"}
        with LLM(args.model, method=method, reward=args.reward, options=options) as llm:
            outputs = llm.generate(prompts, sampling)
        texts = [output.text for output in outputs]
        results[method] = {
            "own": [verdict["label"] == "POSITIVE" for verdict in classify(texts)],
            "second": is_positive_by_inference(args.judge, texts),
            "tokens": [fmean(o.stats.get(f"{role}_tokens", 0) for o in outputs) for role in ("target", "reward")],
            "texts": texts,
        }
    save(args.out, results)
    rows = [[m, share(r["own"]), share(r["second"]), *(f"{n:.0f}" for n in r["tokens"])] for m, r in results.items()]
    terminal.show_table(["", "positive", "by the second judge", "target's tokens", "scorer's tokens"], rows)


if __name__ == "__main__":
    main()
