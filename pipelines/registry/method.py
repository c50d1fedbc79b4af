"""A method's one declaration, which the command line, the docs, the sweeps and the contract tests all read."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from outrider.pipelines import methods as built_in
from outrider.pipelines.engine.actions import DecodeLoop
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry import plugins
from outrider.pipelines.speculative.acceptance.rule import AcceptFunction, accept_exact_match
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.platform.config import DecoderConfig
from outrider.platform.settings.plugin_files import PluginFile
from outrider.platform.settings.schema import Checked, build

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.draft.head import DraftHead


@dataclass(frozen=True)
class NoOptions(Checked):
    pass


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    summary: str
    paper: str | None = None
    deviations: str | None = None  # how it differs from the paper, beyond what its whole family does
    aliases: tuple[str, ...] = ()
    family: Literal["plain", "speculative", "diffusion", "guided"] = "speculative"
    exactness: Literal["exact", "same-distribution", "lossy"] = "exact"
    options: type[Any] = NoOptions  # a Checked dataclass of `option` fields
    drafter: Callable[[Any, DrafterContext], Drafter] | None = None  # is given the options
    schedule: Callable[[Any, LoopContext], DecodeLoop] = lambda options, cast: SequentialLoop(cast)
    overlaps: bool = False  # whether its hosts compute at the same time
    pipelined: bool = False  # whether it needs the target in stages
    split: int | list[int] | None = None  # how many, or the layers in each, if the options say
    replicas: int | None = 1  # the most copies of the target that it can use, one on each device. None is any number
    rule: AcceptFunction = accept_exact_match
    logits: bool = False  # whether the rule reads them. If so, at temperature 0 only a lossy one is called
    hidden: bool = False  # whether it reads the target's final states
    draft_model: Literal["unused", "optional", "required"] = "unused"
    head: "str | type[DraftHead] | None" = None  # the layout that it drafts from. As "module:Class" it is imported late
    any_head: bool = False  # whether every head that can guess will do for its draft model
    own_draft: bool = False  # whether it drafts from the target's own checkpoint, whatever `draft` names
    shares_target: bool = False  # whether its drafter runs on the target's own weights or cache, all on one device
    any_tokenizer: bool = False  # whether its draft model may have another tokenizer than the target
    chains: bool = False  # whether its draft model's guesses off the target's text never matter, so a recording will do
    priced: bool = False  # whether the drafter needs the cost curves
    successors: int = 0  # how many of the target's best tokens at each verified row the drafter is shown
    successors_alone: int = 0  # as many, if the decoder has no draft model
    reads_rejected: bool = False  # whether its drafter reads the draws of rejected rows, which no recording holds
    search: Callable[[Any, Any], Any] | None = None  # a guided method's coroutine, given a Search and the options
    reward: Literal["unused", "optional", "required"] = "unused"
    writes: bool = False  # whether its draft model writes steps of its own, and so may have any tokenizer
    weighs: bool = False  # whether its steps come with their tokens' odds
    check: Callable[[Any, "Checkpoint"], object] = lambda options, target: None  # refuses options that do not fit it
    tailor: Callable[[Any], dict[str, Any]] = lambda options: {}  # those of these fields that the options change

    @property
    def head_type(self) -> "type[DraftHead] | None":
        return pkgutil.resolve_name(self.head) if isinstance(self.head, str) else self.head

    def configure(self, values: Mapping[str, Any]) -> Any:
        return build(self.options_for(values), values, f"{self.name} option")

    def options_for(self, values: Mapping[str, Any]) -> type[Any]:
        """In some families, an option chooses a part that has further options."""
        return self.options

    def given(self, options: Any) -> "Method":
        return dataclasses.replace(self, **self.tailor(options))

    def exactness_of(self, options: Any) -> str:
        """A decoder is as its weakest part, and an option can choose a weaker rule."""
        return self.given(options).exactness

    def describe_options(self, values: Mapping[str, Any] | None = None) -> dict[str, dict[str, Any]]:
        return {
            field.name: {"default": field.default, "search": (), **field.metadata}
            for field in dataclasses.fields(self.options_for(values or {}))
        }


_METHODS: dict[str, Method] = {}


def register(method: Method) -> None:
    for name in (method.name, *method.aliases):
        plugins.declare(_METHODS, name, method, "method")


def install_plugins(files: Sequence[PluginFile]) -> None:
    """Adds these plug-ins' methods. One that fails to import is left out, and `plugins.faults` says why."""
    _import_all()
    plugins.install_files(files)


def find_method(name: str) -> Method:
    _import_all()
    if name not in _METHODS:
        raise plugins.unknown_name("method", name, _METHODS)
    return _METHODS[name]


def resolve_method(config: DecoderConfig) -> tuple[Method, Any]:
    """A decoder's method, as its options make it, and those options."""
    install_plugins(config.plugins)
    method = find_method(config.method)
    options = method.configure(config.options)
    if method.successors_alone and not config.draft:
        method = dataclasses.replace(method, successors=method.successors_alone)
    return method.given(options), options


def all_methods() -> list[Method]:
    _import_all()
    return sorted(set(_METHODS.values()), key=lambda method: (method.family, method.name))


def _import_all() -> None:
    import_built_in()
    plugins.install_packages()


@cache
def import_built_in() -> None:
    for module in pkgutil.walk_packages(built_in.__path__, f"{built_in.__name__}."):
        importlib.import_module(module.name)
