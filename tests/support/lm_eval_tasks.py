"""Small lm-eval tasks whose data is in local files."""

import json

import pytest
import yaml

QUESTIONS = ["one two one two", "red green red", "north", "left right left right left"]
SHOTS = [{"q": f"shot {index}", "a": str(index)} for index in range(20)]


@pytest.fixture(scope="module", autouse=True)
def private_datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


def write_task(folder, name="own", rows=({"q": "a", "a": "b"},), **settings):
    files = {"test": folder / f"{name}.jsonl", "train": folder / "shots.jsonl"}
    for path, lines in zip(files.values(), (rows, SHOTS), strict=True):
        path.write_text("\n".join(map(json.dumps, lines)))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: str(path) for split, path in files.items()}},
        "test_split": "test",
        "fewshot_split": "train",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"until": [], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | settings))
    return str(folder)
