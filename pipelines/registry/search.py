"""How a guided method is declared."""

from collections.abc import Callable
from typing import Any

from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.search.options import RewardOptions


def register_search(search: Callable[..., Any], options: type[Any], **facts: Any) -> None:
    """A search with `RewardOptions` needs a scorer, unless `facts` say that it is optional."""
    usual: dict[str, Any] = {
        "reward": "required" if issubclass(options, RewardOptions) else "unused",
        "draft_model": "required" if facts.get("writes") else "optional",
    }
    register(Method(family="guided", exactness="lossy", search=search, options=options, **usual | facts))
