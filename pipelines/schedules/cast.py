"""What a schedule is built from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from outrider.actors.handle import Handle
from outrider.pipelines.actions import Role
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.rules import Rule, match_draws
from outrider.pipelines.timeline import Timeline

if TYPE_CHECKING:
    from outrider.platform.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Cast:
    target: Role  # the whole model, however it is split
    stages: Sequence[tuple[Role, range]]  # its parts, each with its layers
    checkpoint: "Checkpoint"
    chunk: int  # prompt tokens in a pass
    timeline: Timeline
    replicas: Sequence[Handle] = ()  # of a denoiser, the one in this process first
    drafter: Handle | None = None
    apart: bool = False  # whether the drafter has a process of its own
    drafter_prefills_in_step: bool = False  # whether a draft model reads a long prompt along with the target's chunks
    rule: Rule = match_draws
    logits: bool = False  # whether the rule reads them
    hidden: bool = False  # whether it reads the final states
    lossy: bool = False  # whether it may keep other tokens than the target's even at temperature 0
    successors: int = 0  # how many of the target's best tokens at each row the drafter wants to see
    needs: Needs = field(default_factory=Needs)  # what else it wants

    @cached_property
    def drafting(self) -> dict[str, Role]:
        """The drafter's methods that take batches."""
        methods = ("read", "propose", "prepare", "score")
        return {name: Role(self.drafter, name, drafts=True) for name in methods} if self.drafter else {}

    def roles(self, *methods: str) -> list[Role]:
        return [self.drafting[method] for method in methods if self.drafter]
