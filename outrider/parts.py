"""All that a plug-in imports. These names, as docs/guides/plugins.md describes them, keep working in later releases.

Each decorator makes a method of one part, and takes the method's summary from that part's docstring.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, dataclass_transform, get_args

from outrider.pipelines.diffusion.canvas import Canvas, Floats, Proposals
from outrider.pipelines.diffusion.parts import Commit, Confidence, DiffusionPart, EarlyStop, diffusion_part
from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.pipelines.registry.method import NoOptions, import_built_in, register
from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements, draft_head
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.registry.speculative import SpeculativeMethod, borrow_drafter
from outrider.pipelines.search.options import RewardOptions, SearchOptions
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule, Exactness
from outrider.pipelines.speculative.acceptance.verified import Verified
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.pipelines.speculative.validation import validate_draft
from outrider.platform.core.segments import Mask, Readout, SamplingMetadata
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "Canvas",
    "Checked",
    "Commit",
    "Confidence",
    "Drafter",
    "EarlyStop",
    "Floats",
    "Growth",
    "History",
    "Mask",
    "Needs",
    "Node",
    "Path",
    "Pause",
    "PerTenant",
    "Proposals",
    "Readout",
    "RewardOptions",
    "RuleOptions",
    "Search",
    "SearchOptions",
    "Searching",
    "Sync",
    "Target",
    "Tree",
    "Verified",
    "diffusion",
    "drafter",
    "head",
    "option",
    "rule",
    "search",
    "shape",
]

NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")

_F = TypeVar("_F", bound=Callable[..., Any])
_P = TypeVar("_P", bound=DiffusionPart)

import_built_in()  # first, so that a clash of names is the plug-in's error


class Target(Protocol):
    """The frozen target. Tensors are float32."""

    layers: int
    width: int
    vocabulary: int

    def embed(self, tokens: "Tensor") -> "Tensor":
        """Rows of its embedding table."""

    def normed(self, outputs: "Tensor") -> "Tensor":
        """Final states, from the outputs of its last layer."""

    def logits(self, states: "Tensor") -> "Tensor":
        """From final states."""


@dataclass(frozen=True)
class RuleOptions(Checked):
    draft_length: int = option(4, "The most tokens drafted in a round", low=1, high=256, search=(1, 10))


def drafter(name: str, options: type[Checked] = NoOptions, *, paper: str | None = None) -> Callable[[_F], _F]:
    """For a subclass of `Drafter` that is made from the options and the `Target`."""

    def declare(kind: _F) -> _F:
        def make(values: Any, resources: DrafterContext) -> Drafter:
            from outrider.platform.checkpoints.checkpoint import Checkpoint  # these import torch
            from outrider.platform.models.draft.plugin import TargetView

            assert resources.config

            class Vetted(kind):  # type: ignore[valid-type, misc]
                def draft(self, histories: list[History]) -> list[Tree]:
                    drafts = zip(super().draft(histories), histories, strict=True)
                    return [validate_draft(tree, history, resources.vocab_size, name) for tree, history in drafts]

            return Vetted(values, TargetView(Checkpoint(resources.config.model_source)))

        register(SpeculativeMethod(**_facts(name, kind, paper), options=_checked(options, Checked), drafter=make))
        return kind

    return declare


def shape(
    name: str, options: type[Checked] = NoOptions, *, choices: int = 4, paper: str | None = None
) -> Callable[[_F], _F]:
    """For a generator of the options, the root and the `History`. A node that it yields gets `choices` children."""

    def declare(grow: _F) -> _F:
        method = SpeculativeMethod(
            **_facts(name, grow, paper),
            options=_checked(options, Checked),
            drafter=lambda values, resources: TreeDrafter(resources, partial(grow, values), choices),
            requires=Requirements(DRAFT_MODEL_OR_HEAD),
        )
        register(method)
        return grow

    return declare


def rule(
    name: str,
    options: type[RuleOptions] = RuleOptions,
    *,
    exactness: Exactness = "lossy",
    alternatives: int = 8,
    paper: str | None = None,
) -> Callable[[_F], _F]:
    """For a function of the options, a draft model's chain and its `Readout`, which has so many `alternatives`.

    A same-distribution rule is given a sampled chain, and a `Verified` in place of the readout.
    """
    samples = exactness == "same-distribution"
    if exactness not in get_args(Exactness):
        raise ValueError(f"exactness must be one of {', '.join(get_args(Exactness))}.")
    needs = Needs(logits=True) if samples else Needs(top_logprobs=alternatives)

    def apply(accept: Callable[..., Any], tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]) -> Any:
        return accept(tree, Verified(tree, readout, draws) if samples else readout)

    def declare(accept: _F) -> _F:
        method = SpeculativeMethod(
            **_facts(name, accept, paper),
            options=_checked(options, RuleOptions),
            drafter=partial(_chain, rule="rejection" if samples else "match"),
            requires=Requirements(DRAFT_MODEL_OR_HEAD, replay="none" if alternatives else "target"),
            rule=lambda values: AcceptanceRule(partial(apply, partial(accept, values)), exactness, needs),
        )
        register(method)
        return accept

    return declare


@dataclass_transform(field_specifiers=(option,))
def diffusion(name: str, *, paper: str | None = None) -> Callable[[type[_P]], type[_P]]:
    """For a subclass of `Commit`, `Confidence` or `EarlyStop`, whose fields are its options."""

    def declare(kind: type[_P]) -> type[_P]:
        facts = _facts(name, kind, paper)
        register_diffusion(**facts, **{diffusion_part(name)(kind).slot: name})
        return kind

    return declare


def search(name: str, options: type[SearchOptions] = SearchOptions, *, paper: str | None = None) -> Callable[[_F], _F]:
    """For a generator of a `Search` and the options, which returns the reply. With `RewardOptions` it has a scorer."""

    def declare(explore: _F) -> _F:
        register_search(
            explore, _checked(options, SearchOptions), **_facts(name, explore, paper), return_token_stats=True
        )
        return explore

    return declare


def head(name: str, *, paper: str | None = None) -> Callable[[_F], _F]:
    """For a torch module that is made from the `Target`, and has `forward(states, tokens)` and `loss` of the same."""

    def declare(network: _F) -> _F:
        from outrider.platform.models.draft.plugin import PluginHead  # it imports torch

        if not callable(getattr(network, "loss", None)):
            raise TypeError("A head's module needs a method loss(self, states, tokens).")
        kind = type("OwnHead", (PluginHead,), {"method": name, "network": network, "kind": f"a head trained by {name}"})
        facts = _facts(name, network, paper)
        register(
            SpeculativeMethod(**facts, options=RuleOptions, drafter=_chain, requires=Requirements(draft_head(kind)))
        )
        return network

    return declare


def _chain(options: RuleOptions, resources: DrafterContext, rule: str = "match") -> Drafter:
    return borrow_drafter("speculative", resources, draft_length=options.draft_length, rule=rule)


def _facts(name: str, declared: object, paper: str | None) -> dict[str, Any]:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise ValueError(f"A method's name is a letter and then letters, digits, - or _, and not {name!r}.")
    return {"name": name, "summary": (declared.__doc__ or "").strip().partition("\n")[0], "paper": paper}


def _checked(options: Any, base: type) -> type[Any]:
    """A subclass that lacks the decorator would pass for a dataclass, with only its parent's fields."""
    if not issubclass(options, base) or "__dataclass_fields__" not in vars(options):
        raise TypeError(f"The options must extend {base.__name__}, and be marked @dataclass(frozen=True).")
    for own in dataclasses.fields(options):
        if "help" not in own.metadata:
            raise TypeError(f"Declare the option {own.name} as option(default, help).")
    options()  # so that a default outside its own bounds is found now
    return options
