"""The engine of a decoder with `adapt`, whose draft model is trained on the traffic while no request is in flight."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from pathlib import Path
from queue import SimpleQueue

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import AdaptationStats, SchedulerStats
from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.model import Model
from outrider.serve.async_engine import AsyncEngine
from outrider.serve.backend import StreamUpdate
from outrider.serve.openai.auth import SINGLE_TENANT_SALT
from outrider.tuning.training.online.buffer import MAX_TOKENS, ServedRequest
from outrider.tuning.training.online.folder import AdaptationFolder
from outrider.tuning.training.online.trainer import OnlineTrainer


class AdaptingEngine(AsyncEngine):
    """An `AsyncEngine` that gives its finished requests to an `OnlineTrainer`, and swaps in that trainer's weights.

    All requests share the one draft model, so it learns only from those of `single_tenant` that have no `cache_salt`.
    """

    def __init__(self, decoder: Decoder, max_queue: int, interval_s: float, folder: AdaptationFolder) -> None:
        """Starts with the weights that `folder` has from an earlier run. The engine owns the folder from then on."""
        decoder.engine_client()
        assert decoder.executor and decoder.draft_checkpoint
        self._executor, self._max_tokens = decoder.executor, min(MAX_TOKENS, decoder.draft_checkpoint.max_model_len)
        self._replacements: SimpleQueue[Model] = SimpleQueue()
        if version := folder.state.weights_version:
            try:
                self._executor.replace_draft_model(self._load(folder.weights_path(version)))
            except InputError as error:
                fix = f"Delete {folder.path} to start again from the draft model."
                raise InputError(f"adapt cannot load its stored weights. {first_line(error)} {fix}") from None
        super().__init__(decoder, max_queue, interval_s)
        self._trainer = OnlineTrainer(decoder.config, folder, self._install)

    async def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        with self._trainer.paused():
            async with aclosing(super().stream(jobs)) as updates:
                async for update in updates:
                    for index, piece in update:
                        may_learn = jobs[index][1].cache_salt == SINGLE_TENANT_SALT
                        output = piece.output if may_learn else None
                        if output and (request := ServedRequest.of(jobs[index], output, self._max_tokens)):
                            self._trainer.record(request)
                    yield update

    @property
    def stats(self) -> SchedulerStats | None:
        trainer, state = self._trainer, self._trainer.state
        adaptation = AdaptationStats(
            state.accepted_updates,
            state.rejected_updates,
            state.failed_updates,
            trainer.is_updating,
            trainer.num_buffered,
            state.original_tokens_per_pass,
            state.served_tokens_per_pass,
            state.candidate_tokens_per_pass,
        )
        return stats._replace(adaptation=adaptation) if (stats := super().stats) else None

    def close(self) -> None:
        self._trainer.close()
        super().close()

    def _load(self, weights: Path) -> Model:
        return self._executor.load_draft_model(ModelSource(str(weights)))

    def _install(self, weights: Path) -> None:
        self._replacements.put(self._load(weights))
        self._commands.put(lambda: None)  # which wakes an idle engine

    def _step(self) -> None:
        while not self._replacements.empty() and not self._client.has_work:
            self._executor.replace_draft_model(self._replacements.get())
        super()._step()
