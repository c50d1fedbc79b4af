"""Runs unmodified lm-eval and guidellm against `outrider serve`, and compares the scores with transformers'."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from common import parser, save
from servers import NAME, outrider_server

from outrider.dashboards import terminal
from outrider.platform.prompts import load_prompts


def write_tasks(folder: Path, gsm8k: Path, count: int) -> None:
    """One task that generates, and one that compares the likelihoods of four answers."""
    prompts = load_prompts(gsm8k, limit=count + 3)
    answers = [prompt.reference.rpartition("####")[2].strip() for prompt in prompts]
    rows = [{"q": p.text, "a": answers[n], "choices": answers[n : n + 4]} for n, p in enumerate(prompts[:count])]
    (data := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    shared["doc_to_text"] = "Question: {{q}}\nAnswer:"
    last_number = [{"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1}, {"function": "take_first"}]
    tasks = {
        "written": {
            "output_type": "generate_until",
            "doc_to_target": "a",
            "generation_kwargs": {"until": ["Question:"], "max_gen_toks": 48, "do_sample": False},
            "filter_list": [{"name": "number", "filter": last_number}],
            "metric_list": [{"metric": "exact_match"}],
        },
        "chosen": {"output_type": "multiple_choice", "doc_to_target": 0, "doc_to_choice": "choices"},
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | task))


def lm_eval(folder: Path, back_end: str, arguments: str) -> dict:
    out = folder / back_end
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", arguments, "--log_samples"]
    command += ["--include_path", folder, "--tasks", "written,chosen", "--output_path", out, "--device", "cpu"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]

    def answers(task: str) -> list:
        rows = map(json.loads, next(out.rglob(f"samples_{task}_*")).read_text().splitlines())
        return [own[0] for row in rows for own in row["resps"]]

    scores = [results["written"]["exact_match,number"], results["chosen"]["acc,none"]]
    return {"scores": scores, "texts": answers("written"), "likelihoods": [float(a[0]) for a in answers("chosen")]}


def guidellm(program: str, folder: Path, url: str, model: str) -> dict:
    command = [program, "run", "--backend", f"kind=openai_http,target={url}", "--profile", "kind=concurrent,streams=4"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"]
    command += ["--tokenizer", f"kind=huggingface_auto,model={model}", "--constraint", "kind=max_requests,count=12"]
    subprocess.run([*command, "--output", f"kind=json,path={folder}/load.json"], check=True, stdout=sys.stderr)
    metrics = json.loads((folder / "load.json").read_text())["benchmarks"][0]["metrics"]
    return metrics["request_totals"] | {"mean_output_tokens": metrics["output_token_count"]["successful"]["mean"]}


def main() -> None:
    flags = parser(__doc__)
    flags.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    flags.add_argument("gsm8k", type=Path, help="the GSM8K test set")
    flags.add_argument("--questions", type=int, default=12, help="questions in each task")
    flags.add_argument("--guidellm", help="the guidellm executable. Without it, guidellm is not run")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name), args.gsm8k, args.questions)
        with outrider_server("--model", args.model, "--draft", args.draft) as (url, _):
            ours = lm_eval(folder, "local-completions", f"model={NAME},base_url={url}/v1/completions,num_concurrent=4")
            load = args.guidellm and guidellm(args.guidellm, folder, url, args.model)
        theirs = lm_eval(folder, "hf", f"pretrained={args.model},dtype=float32")
    pairs = {key: list(zip(ours[key], theirs[key], strict=True)) for key in ours}
    results = {
        "scores, served and by transformers": pairs["scores"],
        "texts that are the same": f"{sum(a == b for a, b in pairs['texts'])} of {len(pairs['texts'])}",
        "greatest difference in log-likelihood": max(abs(a - b) for a, b in pairs["likelihoods"]),
        "guidellm": load,
    }
    save(args.out, results)
    terminal.show_table(["", ""], [[key, str(value)] for key, value in results.items()])


if __name__ == "__main__":
    main()
