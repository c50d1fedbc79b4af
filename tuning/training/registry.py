import importlib
import pkgutil
from functools import cache

from outrider.pipelines.registry.plugins import unknown_name
from outrider.tuning.training import tasks as built_in
from outrider.tuning.training.feature_task import TaskSpec

_TASKS: dict[str, TaskSpec] = {}


def register_task(kind: TaskSpec) -> None:
    for name in (kind.name, *kind.aliases):
        if name in _TASKS:
            raise ValueError(f"There is already a kind named {name!r}.")
    _TASKS.update(dict.fromkeys((kind.name, *kind.aliases), kind))


def find_task(name: str) -> TaskSpec:
    from outrider.tuning.training.tasks.plugin_head import plugin_tasks  # it imports this module

    _import_built_in()
    if name not in (kinds := plugin_tasks() | _TASKS):
        raise unknown_name("kind", name, kinds)
    return kinds[name]


@cache
def _import_built_in() -> None:
    for module in pkgutil.iter_modules(built_in.__path__, f"{built_in.__name__}."):
        importlib.import_module(module.name)
