"""Tells which head a decoder's `draft` is, from its files alone."""

from typing import NamedTuple

from outrider.pipelines.registry.method import all_methods, find_method, install_plugins
from outrider.pipelines.registry.plugins import import_errors
from outrider.pipelines.registry.requirements import DraftRequirement
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models.draft.head import FORMAT_VERSION, DraftHead, HeadFiles
from outrider.platform.models.draft.plugin import METHOD_KEY as OWN_KEY


def open_head(source: ModelSource | str, target: Checkpoint) -> DraftHead | None:
    """None for an ordinary model."""
    files = HeadFiles(source)
    kind = _kind_of(files, target)
    if kind and (version := files.config.get("outrider_format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this outrider reads {FORMAT_VERSION}. Upgrade it."
        )
    return kind(files, target) if kind else None


def open_draft_model(source: ModelSource, target: Checkpoint, user: str) -> Checkpoint:
    """For a `user` that runs the draft by itself. Some heads' configs would pass for a model's."""
    if (kind := _kind_of(HeadFiles(source), target)) and not kind.is_model:
        raise InputError(
            f"{source} is {kind.description}, and {user} needs a whole model. Name a small one with --draft."
        )
    return Checkpoint(source)


def _kind_of(files: HeadFiles, target: Checkpoint) -> type[DraftHead] | None:
    # The pipeline module comes first, since it may be a lone file, which no other layout can open.
    methods = [method for method in all_methods() if method.head_type]
    methods.sort(key=lambda method: not method.default_requirements.pipeline_stages)
    kinds = dict.fromkeys(kind for method in methods if (kind := method.head_type))
    if kind := next((kind for kind in kinds if kind.matches(files, target)), None):
        return kind
    if method := files.config.get(OWN_KEY):
        fix = " ".join(import_errors()) or "Name its file with --plugin."
        raise InputError(f"{files.name} is the head of the plug-in {method}, which is not loaded. {fix}")
    if other := files.config.get("speculators_model_type"):
        raise InputError(
            f"{files.name} has speculators_model_type: {other}, which is not implemented. Use eagle3, eagle or dflash."
        )
    return None


class DraftSource(NamedTuple):
    """What a decoder's method drafts with."""

    source: ModelSource | None
    may_be_head: bool = True  # a method that drafts with the target's own layers is not after a head among them

    @classmethod
    def of(cls, config: DecoderConfig) -> "DraftSource":
        install_plugins(config.plugins)
        draft = find_method(config.method).default_requirements.draft
        if draft.in_target:
            return cls(config.model_source, bool(draft.head))
        return cls(config.draft_source if config.draft else None)

    @property
    def name(self) -> str | None:
        return self.source.name if self.source else None

    def head(self, target: Checkpoint) -> DraftHead | None:
        return open_head(self.source, target) if self.source and self.may_be_head else None


def method_for_head(head: DraftHead) -> str:
    """The method that it was trained for."""
    return next(method.name for method in all_methods() if method.head_type is type(head))


def check_head(method: str, draft: DraftRequirement, head: DraftHead | None, name: str) -> None:
    """Refuses a draft that the method cannot use."""
    own = draft.head_type
    if head and type(head) is not own and not (draft.any_head and head.can_expand):
        raise InputError(
            f"{name} is {head.description}, which {method} cannot use. Use the method {method_for_head(head)}."
        )
    if not head and own and not draft.any_model:
        raise InputError(f"{method} needs {own.description}, and {name} is not one. Use it with speculative, or auto.")
