"""The workers that only diffusion methods use."""

from functools import cached_property

from outrider.pipelines.diffusion.canvas import Floats
from outrider.pipelines.diffusion.draft_scorer import DiffusionDraftScorer
from outrider.pipelines.diffusion.parts import DraftScoreRequest
from outrider.pipelines.diffusion.replicas import DenoiserReplica
from outrider.pipelines.speculative.drafter import DrafterContext, Needs
from outrider.pipelines.workers.base import ModelWorker
from outrider.platform.config import DecoderConfig


class DenoiserWorker(ModelWorker):
    """Holds a replica of the denoiser, on another device than the engine's."""

    @cached_property
    def rpc_target(self) -> DenoiserReplica:
        return DenoiserReplica(self.model, self._timeline)

    def unload(self) -> None:
        vars(self).pop("rpc_target", None)
        super().unload()


class DiffusionDraftWorker(ModelWorker):
    """Holds the small causal model that scores a denoiser's proposals. A reply depends on those scores."""

    scorer: DiffusionDraftScorer  # exists from `start` to `stop`

    def start(self, config: DecoderConfig, context: DrafterContext) -> Needs:
        self.scorer = DiffusionDraftScorer(self.model)
        return Needs()

    def stop(self) -> None:
        vars(self).pop("scorer", None)

    def score(self, requests: list[DraftScoreRequest]) -> list[Floats]:
        with self._timeline.computing("score", sequences=len(requests)):
            return self.scorer(requests)
