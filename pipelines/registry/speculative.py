"""The drafters that can work ahead of the target, by the names that a method's `drafter` option takes."""

from typing import Any, Literal

from outrider.pipelines.registry.method import find_method
from outrider.pipelines.speculative.drafter import DrafterContext
from outrider.pipelines.speculative.drafters.draft_model import make_expander
from outrider.pipelines.speculative.expander import DrafterAsExpander, Expander
from outrider.platform.settings.schema import option

Source = Literal["model", "prompt-lookup", "suffix-decoding", "token-recycling"]


def source_option(default: Source | None = "model") -> Any:
    return option(default, "Who guesses: the draft model, or a method that needs none")


def source_needs(source: Source) -> dict[str, Any]:
    """What a method that drafts from it must declare."""
    if source == "model":
        return {"draft_model": "required"}
    return {"draft_model": "unused", "successors": find_method(source).successors}


def open_source(source: Source, resources: DrafterContext) -> Expander:
    if source == "model":
        return make_expander(resources)
    method = find_method(source)
    assert method.drafter
    return DrafterAsExpander(method.drafter(method.configure({}), resources))
