from functools import cached_property

from outrider.pipelines.diffusion.replicas import DenoiserReplica
from outrider.pipelines.workers.base import ModelWorker


class DenoiserWorker(ModelWorker):
    """A further copy of a diffusion model."""

    @cached_property
    def _servant(self) -> DenoiserReplica:
        return DenoiserReplica(self.model, self._timeline)

    def unload(self) -> None:
        vars(self).pop("_servant", None)
        super().unload()
