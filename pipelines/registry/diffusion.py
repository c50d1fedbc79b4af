"""A diffusion method is a choice of parts. Its options are the six slots, and those of whichever parts fill them."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from outrider.pipelines.diffusion.loop import DiffusionLoop
from outrider.pipelines.diffusion.parts import PARTS
from outrider.pipelines.diffusion.plan import PLAIN_PARTS, CanvasOptions, DenoisingPlan, make_parts
from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.registry.plugins import unknown_name
from outrider.platform.settings.schema import option


@dataclass(frozen=True, kw_only=True)
class DiffusionMethod(Method):
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)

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
        fields[kind.slot] = Literal[names], option(kind.name, f"One of {', '.join(names)}")
        for own in dataclasses.fields(kind):
            default = method.defaults.get(own.name, own.default)
            fields[own.name] = typing.get_type_hints(kind)[own.name], field(default=default, metadata=own.metadata)
    listed = [(name, *declared) for name, declared in fields.items()]
    return dataclasses.make_dataclass("Options", listed, bases=(CanvasOptions,), frozen=True)


def _tailor(options: CanvasOptions) -> dict[str, Any]:
    parts = make_parts(options)
    return {
        "exactness": "exact" if all(each.exact for each in parts) else "lossy",
        "draft_model": "required" if parts.commit.needs_draft else "unused",
        "replicas": parts.branching.max_branches
        if parts.branching.max_branches > 1 or not parts.blocks.spread
        else None,
    }


def register_diffusion(
    name: str, summary: str, paper: str | None, deviations: str | None = None, **defaults: Any
) -> None:
    """`defaults` choose the parts that differ from plain decoding's, and may change those parts' own defaults."""
    exact = all(PARTS[slot][defaults[slot]]().exact for slot in PLAIN_PARTS.keys() & defaults.keys())
    commit: Any = PARTS["commit"][defaults.get("commit", PLAIN_PARTS["commit"])]
    register(
        DiffusionMethod(
            name=name,
            summary=summary,
            paper=paper,
            deviations=deviations,
            family="diffusion",
            exactness="exact" if exact else "lossy",
            draft_model="required" if commit.needs_draft else "unused",
            defaults=defaults,
            schedule=lambda options, cast: DiffusionLoop(cast, DenoisingPlan(options, cast.checkpoint)),
            overlaps=True,
            check=DenoisingPlan,
            tailor=_tailor,
        )
    )
