"""A decoder config brought to life: checked first, loaded when it is needed, and then driven from any thread."""

import logging
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self, cast

from outrider.pipelines.engine.client import EngineClient, EngineProtocol, Job
from outrider.pipelines.engine.outputs import Output, Piece
from outrider.pipelines.engine.request import validate_request
from outrider.pipelines.engine.timeline import TimelineEvent
from outrider.pipelines.registry.method import find_method, install_plugins, requirements_of, resolve_method
from outrider.pipelines.registry.plugins import warn_of_import_errors
from outrider.pipelines.registry.search import SearchMethod
from outrider.pipelines.search.generator import GeneratorInfo
from outrider.pipelines.search.launcher import SearchLauncher
from outrider.pipelines.speculative.head_detection import DraftSource, check_head
from outrider.pipelines.workers.executor import Executor, ExecutorOverrides
from outrider.pipelines.workers.memory_plan import MemoryEstimator, MemoryPlanner
from outrider.pipelines.workers.placement import device_count, plan_engine_workers, plan_worker, split_target
from outrider.pipelines.workers.spec import ModelInfo, PlacementPlan
from outrider.platform.backends.loader import check_tensor_parallel, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.revisions import pin_revisions
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.models.draft.head import DraftHead
from outrider.platform.profiling.cost import ModelProfile
from outrider.platform.prompts import Prompt
from outrider.platform.requests import ChatRequest, CompletionRequest, read_request
from outrider.platform.requests.processor import PreparedRequest, RequestProcessor
from outrider.platform.sampling.grammar import compile_grammar
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

BATCH_OUTPUT_INTERVAL_S = 0.2  # between reports from the engine when nobody is streaming


class Decoder:
    def __init__(self, config: DecoderConfig, rigging: ExecutorOverrides | None = None) -> None:
        """Refuses whatever can be refused without weights."""
        install_plugins(config.plugins)
        self._surveyor = MemoryEstimator()
        self.checkpoint = self._surveyor.checkpoint(config.model_source)
        self.config, self.overrides = self._concrete(config), rigging or ExecutorOverrides()
        self.max_model_len = min(self.checkpoint.max_model_len, config.cache_tokens or self.checkpoint.max_model_len)
        check_tensor_parallel(self.checkpoint, config)
        # An actor plans for its own machine, and a GPU's cache is sized once all its roles are known.
        if config.placement == "local" and (plan := plan_model(self.checkpoint, config, "target")).device != "cuda":
            self.max_model_len = min(self.max_model_len, plan.num_kv_slots)
        self._budget = MemoryPlanner(self.overrides.share_gpu)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.request_processor = RequestProcessor(self.checkpoint, self.tokenizer, config.chat_template_kwargs)
        self._crew, self._layout = (
            SearchLauncher(GeneratorInfo(self.checkpoint, self.tokenizer, self.max_model_len)),
            PlacementPlan(),
        )
        self._shares_tokenizer = {config.model}  # and the draft model, once that has been checked
        self.check(config)
        warn_of_import_errors()
        self._executor: Executor | None = None
        self._client: EngineClient | None = None
        self._closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def model_info(self) -> dict[str, ModelInfo]:
        """By host, for the method that was last started."""
        return self._executor.model_info | self._crew.loaded if self._executor else {}

    @property
    def placement_plan(self) -> PlacementPlan:
        return self._layout

    @property
    def num_devices(self) -> int:
        """How many that method uses."""
        return device_count(self.placement_plan)

    def check(self, config: DecoderConfig) -> PlacementPlan:
        """Refuses a method or options that these models cannot run. Returns the hosts that it needs."""
        method, options = resolve_method(self._concrete(config))
        method.check_target(config, options, self.checkpoint)
        required = method.requirements(options)
        if isinstance(method, SearchMethod):
            return self.check(self._crew.engine_config(config)) | self._crew.plan(config)
        name = DraftSource.of(config).name
        if required.draft.use == "required" and not name:
            needed = required.draft.description
            raise InputError(f"{method.name} needs {needed}. Name one with --draft, or use a method such as auto.")
        with_draft = required.draft.use != "unused" and bool(name)
        head, draft = self._open_draft(config) if with_draft else (None, None)
        if draft and config.placement == "local":
            plan_model(draft, config, "draft")
        if with_draft:
            check_head(method.name, required.draft, head, str(name))
            if draft and not required.draft.any_tokenizer and draft.name not in self._shares_tokenizer:
                self.tokenizer.check_same_vocab(Tokenizer(draft))
                self._shares_tokenizer.add(draft.name)
        return plan_engine_workers(
            config, required, split_target(config, required, self.checkpoint.num_layers, head), with_draft
        )

    def check_weights(self, with_draft: bool, config: DecoderConfig | None = None) -> PlacementPlan:
        """Fetches the weights, and refuses damaged ones or too many before any is loaded. Returns their seats.

        Actors fetch and check their own, and then there are none.
        """
        if (config := config or self.config).placement != "local":
            return {}
        head, draft = self._open_draft(config) if with_draft else (None, None)
        seats = {host: plan_worker(config, host) for host in (["target", "draft"] if head or draft else ["target"])}
        return self._budget.check_here(config, seats, self._surveyor)

    @property
    def draft_checkpoint(self) -> Checkpoint | None:
        return self._open_draft(self.config)[1]

    @property
    def head(self) -> DraftHead | None:
        """The draft model, if it was trained for this target and cannot run without it."""
        return self._open_draft(self.config)[0]

    def prepare(self, request: ChatRequest | CompletionRequest) -> PreparedRequest:
        """An OpenAI request as the engine's jobs. It loads no weights. An error's first key is the field at fault."""
        prepared = self.request_processor.prepare(request, self.max_model_len)
        try:
            for ids, params in prepared.jobs:
                self._check_job(ids, params)
        except InputError as error:
            if error.key == ("grammar",):
                error.key = ("tools" if prepared.tool_config else "response_format",)
            error.key = error.key or (request.prompt_field,)
            raise
        self._check_search(prepared.jobs[0][1])
        return prepared

    def make_job(self, prompt: Prompt, params: SamplingParams, raw: bool = False) -> Job:
        """A file's row as token ids. Text becomes a user's turn, unless it is `raw` or there is no chat template.

        A row that is a request is prepared as the server would prepare it.
        """
        raw = raw or prompt.raw or not self.tokenizer.has_chat_template
        try:
            if (body := prompt.request_body(params, raw)) is not None:
                [job] = self.prepare(read_request(body)).jobs
            else:
                job = self._encode(prompt, raw), prompt.params(params)
                self._check_job(*job)
        except InputError as error:
            if prompt.where:
                error.args = (f"{prompt.where}: {error}",)
            raise
        return job

    def start(self, **changes: Any) -> None:
        """Loads what is missing and begins afresh. `changes` are to `method`, `options`, `max_batch` or `devices`."""
        with self._lock:
            self._start(config := replace(self.config, **changes))
            if not changes and isinstance(config.devices, int) and self.num_devices < config.devices:
                log.warning("%s uses only %d of the %d devices.", config.method, self.num_devices, config.devices)
            if not changes and config.reward and requirements_of(self.config).reward == "unused":
                log.warning("%s, as it is set, does not use the reward. Try best-of-n.", config.method)

    def stream(
        self, jobs: Sequence[Job], seconds: float = 0.0, delays: Sequence[float] | None = None
    ) -> Generator[tuple[int, Piece], None, None]:
        """Pieces as they are committed, each with the index of its job. Closing the iterator cancels the rest.

        With `delays` the jobs arrive so many seconds from now, and the engine takes no others meanwhile.
        """
        yield from self.engine_client().stream(jobs, seconds, delays)

    def engine_client(self) -> EngineClient:
        """Of the running engine, which is started if there is none."""
        with self._lock:
            return self._client if self._client and self._client.is_open else self._start(self.config)

    def results(self, jobs: Sequence[Job]) -> Generator[Output | OutriderError, None, None]:
        """Each job's samples, in order, as soon as they and all before them are done."""
        order = deque((index, sample) for index, (_, params) in enumerate(jobs) for sample in range(params.n))
        done: dict[tuple[int, int], Output | OutriderError] = {}
        with closing(self.stream(jobs, BATCH_OUTPUT_INTERVAL_S)) as pieces:
            for index, piece in pieces:
                if result := piece.output or piece.error:
                    done[index, piece.sample] = result
                while order and order[0] in done:
                    yield done.pop(order.popleft())

    def outputs(self, jobs: Sequence[Job]) -> list[Output]:
        """As `results`, but a failure is raised."""
        outputs = []
        for result in self.results(jobs):
            if isinstance(result, OutriderError):
                raise result
            outputs.append(result)
        return outputs

    def measure_latency(self) -> dict[str, ModelProfile]:
        """Times each host's passes, for the method that was last started, and then begins afresh."""
        with self._lock:
            assert self._executor
            leaders = [name for name, seat in self._executor.plan.items() if not seat.rank]
            prices = {name: self._executor.workers[name].call("prices").result() for name in leaders}
            self._start(self.config)
            return prices

    def timeline(self) -> dict[str, list[TimelineEvent]]:
        """Each host's events since the last call, if the rigging asks for them."""
        with self._lock:
            return self._executor.timeline() if self._executor else {}

    def close(self) -> None:
        self._closed = True
        if self._executor and self._executor.is_remote:  # at once, or this would wait for a recovery in another thread
            self._executor.close()
        with self._lock:
            if self._client:
                self._client.close()
            self._crew.close()
            if self._executor:
                self._executor.close()

    def _start(self, config: DecoderConfig) -> EngineClient:
        if self._closed:
            raise OutriderError("This decoder is closed. Make a new one.")
        layout, before = self.check(config := self._concrete(config)), self.model_info
        if self._client:
            self._client.close()
        if self._executor and config.devices != self.config.devices:
            self._crew.close()
            self._executor.close()
            self._budget.vacate()
            self._executor, self.config = None, config
        if layout.keys() - before.keys():
            self.check_weights("draft" in layout, config)
        fleet = self._executor = self._executor or Executor(config, self.tokenizer, self.overrides, budget=self._budget)
        hosted = config
        if config.placement == "ray":  # each node has a hub cache of its own, where a branch may mean another commit
            with_draft = bool(layout.keys() & {"draft", "writer"}) and not requirements_of(config).draft.in_target
            hosted = pin_revisions(config, with_draft)
        self._budget.expect(hosted, layout)
        fleet.reserve(layout)
        self._layout, self._crew.loaded, works = layout, {}, cast(EngineProtocol, fleet)
        if isinstance(resolve_method(config)[0], SearchMethod):
            fleet.start(inner := self._crew.engine_config(hosted), self.check(inner))
            works = self._crew.start(hosted, fleet, self._budget.sized(layout))
        else:
            fleet.start(hosted, layout)
        if not before and (quantization := self.model_info["target"].quantization):
            log.warning("The target is quantised to %s. That changes the model, and so its replies.", quantization)
        self.config, self._client = config, EngineClient(works)
        return self._client

    def _open_draft(self, config: DecoderConfig) -> tuple[DraftHead | None, Checkpoint | None]:
        """It is one or the other."""
        head, source = self._surveyor.head(config), DraftSource.of(config).source
        return head, self._surveyor.checkpoint(source) if source and not head else None

    def _concrete(self, config: DecoderConfig) -> DecoderConfig:
        """The config with the method that really runs on this target."""
        return replace(config, method=find_method(config.method).name_for(self.checkpoint) or config.method)

    def _encode(self, prompt: Prompt, raw: bool) -> list[int]:
        if prompt.token_ids is not None:
            return prompt.token_ids
        if prompt.text is not None and raw:
            return self.request_processor.encode_text(prompt.text, self.max_model_len)
        messages = prompt.messages or [{"role": "user", "content": prompt.text or ""}]
        return self.request_processor.encode_chat(messages, self.max_model_len)

    def _check_job(self, ids: list[int], params: SamplingParams) -> None:
        validate_request(ids, params, self.checkpoint.vocab_size, self.max_model_len)
        if self.checkpoint.denoiser_spec:
            method, options = resolve_method(self.config)
            method.check_request(options, self.checkpoint, ids, params)
        if params.grammar is not None:
            compile_grammar(self.config.model_source, params.grammar)

    def _check_search(self, params: SamplingParams) -> None:
        """A search's engine would refuse these log-probabilities too, but only once a stream had its status."""
        if (
            params.logprobs is None
            or not params.speculate
            or not isinstance(method := resolve_method(self.config)[0], SearchMethod)
        ):
            return
        if name := "echo" if params.prompt_logprobs is not None else "logprobs" if method.draft_generates else None:
            problem = f"{method.name} cannot give these log-probabilities. Drop {name}, or set speculate to false."
            raise InputError(problem, key=(name,))
