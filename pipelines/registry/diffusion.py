"""The declaration of a diffusion method: a part for each of the six slots of the diffusion loop."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from outrider.pipelines.diffusion.loop import DiffusionLoop
from outrider.pipelines.diffusion.parts import PARTS
from outrider.pipelines.diffusion.plan import (
    PLAIN_PARTS,
    CanvasOptions,
    DenoisingPlan,
    make_parts,
    validate_diffusion_request,
)
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.registry.plugins import unknown_name
from outrider.pipelines.registry.requirements import DRAFT_MODEL, NO_DRAFT, Requirements
from outrider.pipelines.speculative.acceptance.rule import Exactness
from outrider.platform.core.capabilities import Capability
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True, eq=False)
class DiffusionMethod(Method):
    """A method for diffusion models. Its options are the six slots, and the options of the parts that fill them."""

    family = "diffusion"
    model_kinds = ("diffusion",)
    draft_worker = "outrider.pipelines.workers.diffusion:DiffusionDraftWorker"

    defaults: Mapping[str, Any] = field(default_factory=dict)

    def exactness_of(self, options: CanvasOptions) -> Exactness:
        return "exact" if all(part.exact for part in make_parts(options)) else "lossy"

    def requirements(self, options: CanvasOptions) -> Requirements:
        parts = make_parts(options)
        branches = parts.branching.max_branches
        return Requirements(
            DRAFT_MODEL if parts.commit.needs_draft else NO_DRAFT,
            max_replicas=branches if branches > 1 or not parts.blocks.spread else None,
            concurrent=True,
            capabilities=(Capability.ATTENTION_WEIGHTS,) if parts.commit.attention_layers else (),
        )

    def decode_loop(self, options: CanvasOptions, context: LoopContext) -> DiffusionLoop:
        return DiffusionLoop(context, DenoisingPlan(options, context.checkpoint))

    def check_request(self, options: Any, target: "Checkpoint", prompt: list[int], params: SamplingParams) -> None:
        check_diffusion_request(options, target, prompt, params)

    def options_for(self, values: Mapping[str, Any]) -> type[Any]:
        chosen = {slot: values.get(slot, self.defaults.get(slot, plain)) for slot, plain in PLAIN_PARTS.items()}
        for slot, name in chosen.items():
            if not isinstance(name, str) or name not in PARTS[slot]:
                raise unknown_name(slot, name, PARTS[slot])
        kinds: list[Any] = [PARTS[slot][name] for slot, name in chosen.items()]
        return _options(self, tuple(kinds))


@cache
def _options(method: DiffusionMethod, chosen: tuple[Any, ...]) -> type[Any]:
    fields: dict[str, tuple[Any, Any]] = {}
    for kind in chosen:
        names = tuple(sorted(PARTS[kind.slot]))
        fields[kind.slot] = Literal[names], option(kind.name, f"The part in this slot: one of {', '.join(names)}")
        for option_field in dataclasses.fields(kind):
            name, default = option_field.name, method.defaults.get(option_field.name, option_field.default)
            fields[name] = typing.get_type_hints(kind)[name], field(default=default, metadata=option_field.metadata)
    listed = [(name, *declared) for name, declared in fields.items()]
    return dataclasses.make_dataclass("Options", listed, bases=(CanvasOptions,), frozen=True)


def check_diffusion_request(
    options: CanvasOptions, target: "Checkpoint", prompt: list[int], params: SamplingParams
) -> None:
    if spec := target.denoiser_spec:
        mask_id = spec.mask_id if options.mask_id is None else options.mask_id
        validate_diffusion_request(prompt, params, dataclasses.replace(spec, mask_id=mask_id))


def register_diffusion(
    name: str, summary: str, paper: str | None, deviations: str | None = None, **defaults: Any
) -> None:
    """`defaults` choose the parts that differ from plain decoding's, and may change those parts' own defaults."""
    described: dict[str, Any] = {"name": name, "summary": summary, "paper": paper, "deviations": deviations}
    register(DiffusionMethod(**described, defaults=defaults, check=DenoisingPlan))
