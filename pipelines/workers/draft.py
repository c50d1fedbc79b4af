import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from outrider.pipelines.diffusion.canvas import DraftScoreRequest, Floats
from outrider.pipelines.diffusion.draft_scorer import DiffusionDraftScorer
from outrider.pipelines.registry.method import requirements_of, resolve_method
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, Needs, Sync
from outrider.pipelines.speculative.tree import Tree
from outrider.pipelines.workers.base import ModelWorker
from outrider.platform.config import DecoderConfig

log = logging.getLogger(__name__)


class DraftWorker(ModelWorker):
    drafter: Drafter  # from `start` to `stop`
    scorer: DiffusionDraftScorer  # in its place, for a diffusion model

    def start(self, config: DecoderConfig, resources: DrafterContext) -> Needs:
        if not resolve_method(config)[0].has_drafter:
            self.scorer = DiffusionDraftScorer(self.model)
            return Needs()
        cost = self.curve(self.model) if requirements_of(config).cost_tables else None
        self.drafter = make_drafter(
            config, replace(resources, draft_model=self.model, head=self._head, draft_cost=cost)
        )
        return self.drafter.needs

    def stop(self) -> None:
        vars(self).pop("drafter", None)
        vars(self).pop("scorer", None)

    def score(self, passages: list[DraftScoreRequest]) -> list[Floats]:
        with self._timeline.computing("score", sequences=len(passages)):
            return self.scorer(passages)

    def read(self, syncs: list[Sync]) -> None:
        with _log_errors("read a prompt"), self._timeline.computing("read the prompt", sequences=len(syncs)):
            self.drafter.read(syncs)

    def propose(self, syncs: list[Sync]) -> list[Tree]:
        with self._timeline.computing("draft", sequences=len(syncs)):
            return self.drafter.propose(syncs)

    def prepare(self, sequences: list[int]) -> None:
        with _log_errors("prepare"), self._timeline.computing("prepare", sequences=len(sequences)):
            self.drafter.prepare(sequences)

    def release(self, sync: Sync, finished: bool) -> None:
        self.drafter.release(sync, finished)


@contextmanager
def _log_errors(doing: str) -> Iterator[None]:
    """For calls that nobody waits for, whose errors would otherwise go unseen."""
    try:
        yield
    except Exception:
        log.exception("The drafter failed to %s", doing)


def make_drafter(config: DecoderConfig, resources: DrafterContext) -> Drafter:
    method, options = resolve_method(config)
    return method.make_drafter(options, resources)
