"""The feature tasks by name: those that the modules of `tasks/` register, and one for each plug-in's head."""

import importlib
import pkgutil

from outrider.pipelines.registry.plugins import unknown_name
from outrider.tuning.training import tasks
from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.tasks.plugin_head import plugin_tasks

_TASKS: dict[str, TaskSpec] = {}


def register_task(spec: TaskSpec, *aliases: str) -> None:
    for name in (spec.name, *aliases):
        if name in _TASKS:
            raise ValueError(f"There is already a training task named {name!r}.")
        _TASKS[name] = spec


def find_task(name: str) -> TaskSpec:
    # A task that is a package registers itself in its __init__.py, so no deeper module needs importing.
    for module in pkgutil.iter_modules(tasks.__path__, f"{tasks.__name__}."):
        importlib.import_module(module.name)
    if name not in (specs := plugin_tasks() | _TASKS):
        raise unknown_name("kind", name, specs)
    return specs[name]
