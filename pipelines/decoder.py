"""A decoder config brought to life: checked first, loaded when it is needed, and then driven from any thread."""

import logging
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self, cast

from outrider.pipelines.budget import Budget, Surveyor
from outrider.pipelines.diffusion import recipe
from outrider.pipelines.fleet import Fleet, Rigging
from outrider.pipelines.guided.crew import Crew
from outrider.pipelines.guided.writers import Voice
from outrider.pipelines.heads.finding import Draft, check_head
from outrider.pipelines.heads.head import Head
from outrider.pipelines.layout import Layout, device_count, plan_layout, plan_seat, split_target
from outrider.pipelines.loaded import Loaded
from outrider.pipelines.mailroom import Job, Mailroom, Works
from outrider.pipelines.method import install, resolve
from outrider.pipelines.outputs import Output, Piece
from outrider.pipelines.plugins import warn_of_faults
from outrider.pipelines.sequence import check_request
from outrider.pipelines.timeline import Event
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError, OutriderError
from outrider.platform.grammar import compiled
from outrider.platform.loading import plan_model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import check_ranks, check_shareable
from outrider.platform.models.revisions import pin_revisions
from outrider.platform.prices import Prices
from outrider.platform.prompts import Prompt
from outrider.platform.requests import ChatRequest, CompletionRequest, read_request
from outrider.platform.requests.processor import PreparedRequest, RequestProcessor
from outrider.platform.sampling import SamplingParams
from outrider.platform.schema import unquoted
from outrider.platform.tokenizer import Tokenizer

log = logging.getLogger(__name__)

BATCH_SECONDS = 0.2  # between reports from the engine when nobody is streaming


class Decoder:
    def __init__(self, config: DecoderConfig, rigging: Rigging | None = None) -> None:
        """Refuses whatever can be refused without weights."""
        install(config.plugins)
        self._surveyor = Surveyor()
        self.checkpoint = self._surveyor.checkpoint(config.model_source)
        self.config, self.rigging = self._concrete(config), rigging or Rigging()
        self.window = min(self.checkpoint.window, config.cache_tokens or self.checkpoint.window)
        check_ranks(self.checkpoint, config.tensor_parallel)
        # An actor plans for its own machine, and a GPU's cache is sized once all its roles are known.
        if config.placement == "local" and (plan := plan_model(self.checkpoint, config, "target")).device != "cuda":
            self.window = min(self.window, plan.capacity)
        self._budget = Budget(self.rigging.sparing)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.requests = RequestProcessor(self.checkpoint, self.tokenizer, config.chat_template_kwargs)
        self._crew, self._layout = Crew(Voice(self.checkpoint, self.tokenizer, self.window)), Layout()
        self._shares_tokenizer = {config.model}  # and the draft model, once that has been checked
        self.check(config)
        warn_of_faults()
        self._fleet: Fleet | None = None
        self._mailroom: Mailroom | None = None
        self._closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def loaded(self) -> dict[str, Loaded]:
        """By host, for the method that was last started."""
        return self._fleet.loaded | self._crew.loaded if self._fleet else {}

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def devices(self) -> int:
        """How many that method uses."""
        return device_count(self.layout)

    def check(self, config: DecoderConfig) -> Layout:
        """Refuses a method or options that these models cannot run. Returns the hosts that it needs."""
        method, options = resolve(self._concrete(config))
        if method.family != "plain" and (method.family == "diffusion") != bool(self.checkpoint.denoising):
            kind, fitting = ("a", "fast-dllm") if self.checkpoint.denoising else ("not a", "auto")
            raise InputError(
                f"{config.model} is {kind} diffusion model, so {method.name} cannot decode it. Try {fitting}, or plain."
            )
        if config.draft_vocabulary and self.checkpoint.denoising:
            raise InputError(
                f"{config.model} is a diffusion model, whose drafts cannot be trimmed. Drop draft_vocabulary."
            )
        if method.shares_target:
            check_shareable(method.name, config, self.checkpoint)
        method.check(options, self.checkpoint)
        if method.search:
            return self.check(self._crew.engine_config(config)) | self._crew.plan(config)
        name = Draft.of(config).name
        if method.draft_model == "required" and not name:
            needed = method.head_type.kind if method.head_type and not method.pipelined else "a draft model"
            raise InputError(f"{method.name} needs {needed}. Name one with --draft, or use a method such as auto.")
        with_draft = method.draft_model != "unused" and bool(name)
        head, draft = self._open_draft(config) if with_draft else (None, None)
        if draft and config.placement == "local":
            plan_model(draft, config, "draft")
        if with_draft:
            check_head(method, head, str(name))
            if draft and not method.any_tokenizer and draft.name not in self._shares_tokenizer:
                self.tokenizer.check_drafter(Tokenizer(draft))
                self._shares_tokenizer.add(draft.name)
        return plan_layout(config, method, split_target(config, method, self.checkpoint.layers, head), with_draft)

    def check_weights(self, with_draft: bool, config: DecoderConfig | None = None) -> Layout:
        """Fetches the weights, and refuses damaged ones or too many before any is loaded. Returns their seats.

        Actors fetch and check their own, and then there are none.
        """
        if (config := config or self.config).placement != "local":
            return {}
        head, draft = self._open_draft(config) if with_draft else (None, None)
        seats = {host: plan_seat(config, host) for host in (["target", "draft"] if head or draft else ["target"])}
        return self._budget.check_here(config, seats, self._surveyor)

    @property
    def draft_checkpoint(self) -> Checkpoint | None:
        return self._open_draft(self.config)[1]

    @property
    def head(self) -> Head | None:
        """The draft model, if it was trained for this target and cannot run without it."""
        return self._open_draft(self.config)[0]

    def prepare(self, request: ChatRequest | CompletionRequest) -> PreparedRequest:
        """An OpenAI request as the engine's jobs. It loads no weights. An error's first key is the field at fault."""
        prepared = self.requests.prepare(request, self.window)
        try:
            for ids, params in prepared.jobs:
                self._check_job(ids, params)
        except InputError as error:
            if error.key == ("grammar",):
                error.key = ("tools" if prepared.offer else "response_format",)
            error.key = error.key or (request.prompt_field,)
            raise
        self._check_search(prepared.jobs[0][1])
        return prepared

    def job(self, prompt: Prompt, params: SamplingParams, raw: bool = False) -> Job:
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
            if not changes and isinstance(config.devices, int) and self.devices < config.devices:
                log.warning("%s uses only %d of the %d devices.", config.method, self.devices, config.devices)
            if not changes and config.reward and resolve(self.config)[0].reward == "unused":
                log.warning("%s, as it is set, does not use the reward. Try best-of-n.", config.method)

    def stream(
        self, jobs: Sequence[Job], seconds: float = 0.0, delays: Sequence[float] | None = None
    ) -> Generator[tuple[int, Piece], None, None]:
        """Pieces as they are committed, each with the index of its job. Closing the iterator cancels the rest.

        With `delays` the jobs arrive so many seconds from now, and the engine takes no others meanwhile.
        """
        yield from self.mailroom().stream(jobs, seconds, delays)

    def mailroom(self) -> Mailroom:
        """Of the running engine, which is started if there is none."""
        with self._lock:
            return self._mailroom if self._mailroom and self._mailroom.is_open else self._start(self.config)

    def results(self, jobs: Sequence[Job]) -> Generator[Output | OutriderError, None, None]:
        """Each job's samples, in order, as soon as they and all before them are done."""
        order = deque((index, sample) for index, (_, params) in enumerate(jobs) for sample in range(params.n))
        done: dict[tuple[int, int], Output | OutriderError] = {}
        with closing(self.stream(jobs, BATCH_SECONDS)) as pieces:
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

    def prices(self) -> dict[str, Prices]:
        """Times each host's passes, for the method that was last started, and then begins afresh."""
        with self._lock:
            assert self._fleet
            leaders = [name for name, seat in self._fleet.layout.items() if not seat.rank]
            prices = {name: self._fleet.hosts[name].call("prices").result() for name in leaders}
            self._start(self.config)
            return prices

    def timeline(self) -> dict[str, list[Event]]:
        """Each host's events since the last call, if the rigging asks for them."""
        with self._lock:
            return self._fleet.timeline() if self._fleet else {}

    def close(self) -> None:
        self._closed = True
        if self._fleet and self._fleet.is_remote:  # at once, or this would wait for a recovery in another thread
            self._fleet.close()
        with self._lock:
            if self._mailroom:
                self._mailroom.close()
            self._crew.close()
            if self._fleet:
                self._fleet.close()

    def _start(self, config: DecoderConfig) -> Mailroom:
        if self._closed:
            raise OutriderError("This decoder is closed. Make a new one.")
        layout, before = self.check(config := self._concrete(config)), self.loaded
        if self._mailroom:
            self._mailroom.close()
        if self._fleet and config.devices != self.config.devices:
            self._crew.close()
            self._fleet.close()
            self._budget.vacate()
            self._fleet, self.config = None, config
        if layout.keys() - before.keys():
            self.check_weights("draft" in layout, config)
        fleet = self._fleet = self._fleet or Fleet(config, self.tokenizer, self.rigging, budget=self._budget)
        hosted = config
        if config.placement == "ray":  # each node has a hub cache of its own, where a branch may mean another commit
            with_draft = bool(layout.keys() & {"draft", "writer"}) and not resolve(config)[0].own_draft
            hosted = pin_revisions(config, with_draft)
        self._budget.expect(hosted, layout)
        fleet.reserve(layout)
        self._layout, self._crew.loaded, works = layout, {}, cast(Works, fleet)
        if resolve(config)[0].search:
            fleet.start(inner := self._crew.engine_config(hosted), self.check(inner))
            works = self._crew.start(hosted, fleet, self._budget.sized(layout))
        else:
            fleet.start(hosted, layout)
        if not before and (quantization := self.loaded["target"].quantization):
            log.warning("The target is quantised to %s. That changes the model, and so its replies.", quantization)
        self.config, self._mailroom = config, Mailroom(works)
        return self._mailroom

    def _open_draft(self, config: DecoderConfig) -> tuple[Head | None, Checkpoint | None]:
        """It is one or the other."""
        head, source = self._surveyor.head(config), Draft.of(config).source
        return head, self._surveyor.checkpoint(source) if source and not head else None

    def _concrete(self, config: DecoderConfig) -> DecoderConfig:
        """In a diffusion model the one other exact method spends more arithmetic, so `auto` is plain decoding."""
        return replace(config, method="plain") if config.method == "auto" and self.checkpoint.denoising else config

    def _encode(self, prompt: Prompt, raw: bool) -> list[int]:
        if prompt.token_ids is not None:
            return prompt.token_ids
        if prompt.text is not None and raw:
            return self.requests.encode_text(prompt.text, self.window)
        messages = prompt.messages or [{"role": "user", "content": prompt.text or ""}]
        return self.requests.encode_chat(messages, self.window)

    def _check_job(self, ids: list[int], params: SamplingParams) -> None:
        check_request(ids, params, self.checkpoint.vocabulary, self.window)
        if reading := self.checkpoint.denoising:
            mask_id = unquoted(self.config.options.get("mask_id", reading.mask_id), int)
            recipe.check_request(ids, params, replace(reading, mask_id=mask_id))
        if params.grammar is not None:
            compiled(self.config.model_source, params.grammar)

    def _check_search(self, params: SamplingParams) -> None:
        """A search's engine would refuse these log-probabilities too, but only once a stream had its status."""
        if params.logprobs is None or not params.speculate or not (method := resolve(self.config)[0]).search:
            return
        if name := "echo" if params.prompt_logprobs is not None else "logprobs" if method.writes else None:
            problem = f"{method.name} cannot give these log-probabilities. Drop {name}, or set speculate to false."
            raise InputError(problem, key=(name,))
