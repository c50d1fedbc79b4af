"""Finds and checks lm-eval's tasks without loading their data.

lm-eval is optional, slow to import, and by default reports what it loads. This module deals with all three.
"""

import importlib.util
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from lm_eval.tasks import TaskManager


SEED = 1234  # lm-eval's default, so that the few-shot examples are those that its command line samples

# A library reads its variable only on import, so in a library that is already imported the setting is set directly.
_TELEMETRY_SETTINGS = [
    ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
    ("evaluate.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
    ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
]


def require_lm_eval() -> None:
    """Checks that lm-eval is installed, and turns its telemetry off. Call this before any use of lm-eval."""
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("lm-eval is not installed. Add it with: pip install 'outrider[eval]'")
    for module, name, value in _TELEMETRY_SETTINGS:
        os.environ[name] = str(int(value))
        if module in sys.modules:
            setattr(sys.modules[module], name, value)


@contextmanager
def running_lm_eval() -> Iterator[None]:
    """Seeds lm-eval as its command line does, and turns off its progress bars, forks and standard output."""
    import numpy as np
    from lm_eval.api import task

    states = random.getstate(), np.random.get_state()
    random.seed(0)  # some tasks shuffle their rows or choices with the global generators
    np.random.seed(SEED)
    try:
        with (
            patch.object(task, "tqdm", partial(task.tqdm, disable=True)),
            patch.dict(os.environ, DISABLE_MULTIPROC="1"),
            redirect_stdout(sys.stderr),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@dataclass(frozen=True)
class LmEvalTasks(Checked):
    """The tasks to score a decoder on, and their settings. This is also the `lm_eval` key of a sweep file."""

    tasks: list[str]  # lm-eval's names of tasks, groups or tags
    limit: int | None = option(None, "Score only this many rows from the start of each task", low=1)
    fewshot: int | None = option(None, "Few-shot examples in a prompt; by default the task's number", low=0, high=1000)
    metric: str | None = option(None, "METRIC or METRIC,FILTER; by default each task's first metric")
    include_path: str | None = option(None, "A folder of further task files")
    max_tokens: int | None = option(None, "The most tokens in a reply; by default the task's own number", low=1)
    raw: bool = option(False, "Use no chat template")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tasks:
            raise InputError("tasks is empty. Name at least one of lm-eval's, such as gsm8k.")

    def check(self) -> None:
        """Refuses unknown or unsuitable tasks, without loading any data."""
        self.task_manager()

    def task_manager(self) -> "TaskManager":
        """Returns an lm-eval task manager that knows all of these tasks."""
        require_lm_eval()
        if self.include_path and not Path(self.include_path).is_dir():
            raise InputError(f"There is no folder {self.include_path}. include_path names a folder of task files.")
        task_manager = _task_manager_for(self.tasks, self.include_path)
        if not set(self.tasks) <= set(task_manager.all_subtasks):
            task_manager = _full_task_manager(self.include_path)
        for name in self.tasks:
            if name not in task_manager.task_index:
                raise _unknown(name, task_manager.all_tasks)
            _check_entry(name, task_manager.task_index)
        return task_manager


def check_task_type(name: str, output_type: str, runs_code: bool) -> None:
    if output_type != "generate_until":
        raise InputError(
            f"{name} is scored by likelihood ({output_type}), which no decoding method changes. "
            "Choose a generative task, such as gsm8k or mmlu_generative."
        )
    if runs_code:
        raise InputError(
            f"{name} runs the code that the model writes, which needs a sandbox. "
            "Choose another task, or hand DecoderLM to lm-eval yourself, as docs/guides/evaluation.md shows."
        )


def _task_manager_for(names: list[str], include_path: str | None) -> "TaskManager":
    """A quick task manager that reads only the folders whose names start a task's name, where most tasks are."""
    from lm_eval import tasks

    folders = [folder for folder in sorted(Path(tasks.__file__).parent.iterdir()) if folder.is_dir()]
    likely = [folder for folder in folders if any(name.startswith(folder.name) for name in names)]
    return tasks.TaskManager(include_path=[*likely, *filter(None, [include_path])], include_defaults=False)


@cache
def _full_task_manager(include_path: str | None) -> "TaskManager":
    """A task manager that knows every task. It takes seconds, since lm-eval reads thousands of task files."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=include_path)


def _check_entry(name: str, index: Mapping[str, Any]) -> None:
    """Checks what a task's file declares. A task in Python, or inside a group's file, is checked once it is loaded."""
    entry = index[name]
    settings = entry.cfg or {}
    if entry.kind.name == "TASK":
        check_task_type(name, settings.get("output_type", "generate_until"), bool(settings.get("unsafe_code")))
    elif entry.kind.name in ("TAG", "GROUP"):
        for member in settings.get("task") or sorted(entry.tags):
            if isinstance(member, str) and member != name and member in index:
                _check_entry(member, index)


def _unknown(name: str, known: list[str]) -> InputError:
    nearest = get_close_matches(name, known)
    hint = f" The nearest: {', '.join(nearest)}." if nearest else ""
    return InputError(f"lm-eval has no task {name!r}.{hint} List them with `lm-eval ls tasks`, or give include_path.")
