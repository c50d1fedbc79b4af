"""A decoder config brought to life: checked first, loaded when it is needed, and then driven from any thread."""

import logging
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from outrider.actors.handle import Handle
from outrider.actors.placement import Device, Placement, open_placement
from outrider.pipelines.mailroom import Job, Mailroom
from outrider.pipelines.method import find_method
from outrider.pipelines.outputs import Output, Piece
from outrider.pipelines.roles import DraftHost, Loaded, TargetHost
from outrider.pipelines.sequence import check_request
from outrider.platform import machine
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError, OutriderError
from outrider.platform.loading import chosen_device, plan_model, weight_bytes
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.prompts import Prompt
from outrider.platform.sampling import SamplingParams
from outrider.platform.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.2  # between reports from the engine when nobody is streaming


class Decoder:
    def __init__(self, config: DecoderConfig) -> None:
        """Refuses whatever can be refused without weights."""
        find_method(config.method).configure(config.options)
        self.config = config
        self.checkpoint = Checkpoint(config.model)
        self.window = min(self.checkpoint.window, config.cache_tokens or self.checkpoint.window)
        if config.placement == "local":  # an actor plans for its own machine
            self.window = min(self.window, plan_model(self.checkpoint, config, "target").capacity)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.check(config)
        self.loaded: dict[str, Loaded] = {}
        self._placement: Placement | None = None
        self._hosts: dict[str, Handle] = {}
        self._mailroom: Mailroom | None = None
        self._closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def check(self, config: DecoderConfig) -> bool:
        """Refuses a method or options that these models cannot run. Returns whether it uses the draft model."""
        method = find_method(config.method)
        method.configure(config.options)
        if method.draft_model == "required" and not config.draft:
            raise InputError(f"{method.name} needs a draft model. Name one with --draft, or use a method such as auto.")
        return method.draft_model != "unused" and self.draft_checkpoint is not None

    def check_weights(self, with_draft: bool) -> None:
        """Fetches the weights, and refuses damaged ones or too many before any is loaded. Actors fetch their own."""
        if self.config.placement != "local":
            return
        needed = weight_bytes(self.checkpoint, plan := plan_model(self.checkpoint, self.config, "target"))
        if with_draft and (draft := self.draft_checkpoint):
            needed += weight_bytes(draft, plan_model(draft, self.config, "draft"))
        if needed > (memory := machine.memory_bytes(plan.device)):
            raise InputError(
                f"The weights need {needed / 1e9:.1f} GB, and the {plan.device} has {memory / 1e9:.1f} GB. "
                "Choose a smaller model, or quantise the target."
            )

    @cached_property
    def draft_checkpoint(self) -> Checkpoint | None:
        if not self.config.draft:
            return None
        checkpoint = Checkpoint(self.config.draft)
        if self.config.placement == "local":
            plan_model(checkpoint, self.config, "draft")
        self.tokenizer.check_drafter(Tokenizer(checkpoint))
        return checkpoint

    def job(self, prompt: Prompt, params: SamplingParams, raw: bool = False) -> Job:
        """A file's row as token ids. Text becomes a user's turn, unless it is `raw` or there is no chat template."""
        try:
            if prompt.max_tokens:
                params = replace(params, max_tokens=prompt.max_tokens)
            ids = self._encode(prompt, raw or prompt.raw or not self.tokenizer.has_chat_template)
            check_request(ids, params, self.checkpoint.vocabulary, self.window)
        except InputError as error:
            raise InputError(f"{prompt.where}: {error}" if prompt.where else str(error)) from None
        return ids, params

    def start(self, **changes: Any) -> None:
        """Loads what is missing and begins afresh. `changes` may replace `method`, `options` and `max_batch`."""
        with self._lock:
            self._start(replace(self.config, **changes))

    def stream(self, jobs: Sequence[Job], seconds: float = 0.0) -> Generator[tuple[int, Piece], None, None]:
        """Pieces as they are committed, each with the index of its job. Closing the iterator cancels the rest."""
        with self._lock:
            mailroom = self._mailroom if self._mailroom and self._mailroom.is_open else self._start(self.config)
        yield from mailroom.stream(jobs, seconds)

    def results(self, jobs: Sequence[Job]) -> Generator[Output | OutriderError, None, None]:
        """Each job's samples, in order, as soon as they and all before them are done."""
        order = deque((index, sample) for index, (_, params) in enumerate(jobs) for sample in range(params.n))
        done: dict[tuple[int, int], Output | OutriderError] = {}
        with closing(self.stream(jobs, _BATCH_SECONDS)) as pieces:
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

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._mailroom:
                self._mailroom.close()
            self._hosts.clear()
            if self._placement:
                self._placement.close()

    def _start(self, config: DecoderConfig) -> Mailroom:
        if self._closed:
            raise OutriderError("This decoder is closed. Make a new one.")
        drafts = self.check(config)
        if self._mailroom:
            self._mailroom.close()
        self._load(["target", "draft"] if drafts else ["target"])
        self._hosts["target"].call("start", config, self._hosts["draft"] if drafts else None).result()
        self.config, self._mailroom = config, Mailroom(self._hosts["target"])
        return self._mailroom

    def _encode(self, prompt: Prompt, raw: bool) -> list[int]:
        if prompt.token_ids is not None:
            return prompt.token_ids
        if prompt.text is not None and raw:
            return self.tokenizer.encode(prompt.text)
        messages = prompt.messages or [{"role": "user", "content": prompt.text or ""}]
        return self.tokenizer.encode_chat(messages, self.config.chat_template_kwargs)

    def _load(self, roles: list[str]) -> None:
        config, missing = self.config, [role for role in roles if role not in self._hosts]
        if missing:
            self.check_weights("draft" in roles)
        local = config.placement == "local"
        self._placement = self._placement or open_placement(config.placement)
        device = Device(gpus=(config.devices / 2 if config.draft else 1) if chosen_device(config) == "cuda" else 0)
        for role in missing:
            log.info("Loading %s", config.model if role == "target" else config.draft)
            arguments = (
                (TargetHost, config, self.tokenizer if local else None) if role == "target" else (DraftHost, config)
            )
            self._hosts[role] = self._placement.host(role, *arguments, device=device)
        for role in missing:
            self.loaded[role] = self._hosts[role].call("describe").result()
        if "target" in missing and (quantization := self.loaded["target"].quantization):
            log.warning("The target is quantised to %s. That changes the model, and so its replies.", quantization)
