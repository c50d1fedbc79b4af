"""The declaration of a speculative method: a drafter, an acceptance rule and a decode loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from outrider.pipelines.engine.actions import DecodeLoop
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.method import ByOptions, Method, find_method, for_options
from outrider.pipelines.registry.requirements import DRAFT_MODEL, Requirements
from outrider.pipelines.speculative.acceptance.rule import EXACT_MATCH, AcceptanceRule, Exactness
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext
from outrider.pipelines.speculative.drafters.factory import make_expander
from outrider.pipelines.speculative.expander import DrafterAsExpander, Expander
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.platform.config import DecoderConfig
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.draft.head import DraftHead


@dataclass(frozen=True, kw_only=True, eq=False)
class SpeculativeMethod(Method):
    """A method that drafts tokens and has the target verify them. Each function below is given the options first."""

    family = "speculative"
    has_drafter = True

    drafter: Callable[[Any, DrafterContext], Drafter]
    rule: ByOptions[AcceptanceRule] = EXACT_MATCH
    loop: Callable[[Any, LoopContext], DecodeLoop] = lambda options, context: SequentialLoop(context)
    requires: ByOptions[Requirements] = Requirements()  # noqa: RUF009 (it is frozen)

    def acceptance_rule(self, options: Any) -> AcceptanceRule:
        return for_options(self.rule, options)

    def exactness_of(self, options: Any) -> Exactness:
        return self.acceptance_rule(options).exactness

    def requirements(self, options: Any) -> Requirements:
        return for_options(self.requires, options)

    def decode_loop(self, options: Any, context: LoopContext) -> DecodeLoop:
        """Until the drafter has loaded, and if its worker dies, the loop is that of plain decoding."""
        if not context.drafter:
            return SequentialLoop(context)
        return self.loop(options, replace(context, rule=self.acceptance_rule(options)))

    def make_drafter(self, options: Any, context: DrafterContext) -> Drafter:
        return self.drafter(options, context)

    def check_target(self, config: DecoderConfig, options: Any, target: "Checkpoint") -> None:
        from outrider.platform.models.builder import check_self_drafting  # imports torch

        if self.requirements(options).shares_target and not target.denoiser_spec:
            check_self_drafting(self.name, config, target)
        super().check_target(config, options, target)

    @property
    def head_type(self) -> "type[DraftHead] | None":
        return self.default_requirements.draft.head_type


def borrow_drafter(method: str, context: DrafterContext, **values: Any) -> Drafter:
    """The drafter of another method, found by name, with these values for that method's options."""
    found = find_method(method)
    return found.make_drafter(found.configure(values), context)


# The `drafter` option of the methods whose drafter runs ahead of the target.
ExpanderName = Literal["model", "prompt-lookup", "suffix-decoding", "token-recycling"]


def expander_option(default: ExpanderName | None = "model") -> Any:
    return option(default, "What proposes the draft tokens: the draft model (`model`), or a method that needs none")


def expander_requirements(name: ExpanderName, chains_only: bool = False) -> Requirements:
    """The requirements of a method whose drafter uses this expander while the target computes."""
    if name == "model":
        return Requirements(DRAFT_MODEL, concurrent=True, replay="all" if chains_only else "target")
    return replace(find_method(name).default_requirements, concurrent=True)


def named_expander(name: ExpanderName, context: DrafterContext) -> Expander:
    return make_expander(context) if name == "model" else DrafterAsExpander(borrow_drafter(name, context))
