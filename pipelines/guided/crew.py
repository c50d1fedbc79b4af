"""What a guided method needs beside the target's engine: a scorer, and perhaps an engine for the draft model."""

from dataclasses import fields, replace
from typing import Any

from outrider.pipelines.fleet import Fleet
from outrider.pipelines.guided.conductor import Company, Conductor
from outrider.pipelines.guided.path import Writer
from outrider.pipelines.guided.scorers import Scorers, check_scorer
from outrider.pipelines.guided.writers import Voice
from outrider.pipelines.heads.finding import open_model
from outrider.pipelines.layout import Layout, plan_seat
from outrider.pipelines.loaded import Loaded
from outrider.pipelines.mailroom import Mailroom
from outrider.pipelines.method import Method, find_method, resolve
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError, under
from outrider.platform.rewards.settings import ScorerSettings
from outrider.platform.tokenizer import Tokenizer

_LEAST_BATCH = 64  # `max_batch` counts searches, and each has many sequences


class Crew:
    """It keeps its models from one start to the next, so that a sweep loads them once."""

    def __init__(self, target: Voice) -> None:
        self._target = target
        self._draft: Voice | None = None
        self._writer: Fleet | None = None
        self._scorers: tuple[object, Scorers] | None = None  # with all that they were made from
        self.loaded: dict[str, Loaded] = {}

    def engine_config(self, config: DecoderConfig) -> DecoderConfig:
        """For the engine that writes the target's steps."""
        method, options = resolve(config)
        with under("speculation"):
            inner = find_method(options.speculation)
            if inner.exactness != "exact" or inner.family == "diffusion":
                raise InputError(f"speculation is {inner.name}, which would change the candidates. Try auto, or plain.")
        foreign = method.writes and not self._voice(config).shares_ids
        max_batch = max(config.max_batch, _LEAST_BATCH)
        return replace(
            config, method=inner.name, options={}, draft=None if foreign else config.draft, max_batch=max_batch
        )

    def plan(self, config: DecoderConfig) -> Layout:
        """Its own hosts. Refuses a method whose models are missing."""
        method, options = resolve(config)
        if method.reward == "required" and not config.reward:
            raise InputError(f"{method.name} needs a reward model or function. Name one with --reward.")
        seats = {"writer": plan_seat(config, "writer")} if method.writes else {}
        if _is_scored(method, config):
            check_scorer(config, _settings(options))
            if options.scorers > 1 and config.placement != "ray":
                raise InputError("A pool of scorers needs placement: ray.", key=("scorers",))
            for place in range(1, options.scorers + 1):
                seats[f"reward {place}"] = plan_seat(config, f"reward {place}", place)
        return seats

    def start(self, config: DecoderConfig, fleet: Fleet, layout: Layout) -> Conductor:
        """`fleet` has started the target's engine, and `layout` is the whole decoder's."""
        method, options = resolve(config)
        fleet.reserve(layout)
        voices: dict[Writer, Voice] = {"target": _as_loaded(self._target, fleet)}
        engines: dict[Writer, Mailroom] = {"target": Mailroom(fleet)}
        if method.writes:
            voices["draft"], engines["draft"] = self._start_writer(config, fleet, layout)
        seats = {name: seat for name, seat in layout.items() if seat.role == "reward"}
        scorers = self._start_scorers(config, _settings(options), fleet, seats) if seats else None
        writing = layout["writer" if method.writes else "target"].device
        overlaps = bool(seats) and all(seat.device != writing for seat in seats.values())
        drafter = fleet.loaded.get("draft")
        company = Company(voices, engines, scorers, overlaps, drafter.flops_per_token if drafter else 0)
        return Conductor(method, options, company, config.max_batch, fleet.rigging.clock)

    def close(self) -> None:
        if self._scorers:
            self._scorers[1].close()
        if self._writer:
            self._writer.close()
        self._writer = self._scorers = None

    def _voice(self, config: DecoderConfig) -> Voice:
        if not self._draft:
            if not config.draft:
                raise InputError(f"{config.method} needs a draft model. Name one with --draft.")
            checkpoint = open_model(config.draft_source, self._target.checkpoint, config.method)
            if checkpoint.denoising:
                raise InputError(f"{config.draft} is a diffusion model, and cannot write steps. Give a causal one.")
            tokenizer = Tokenizer(checkpoint)
            self._draft = Voice(checkpoint, tokenizer, checkpoint.window, not self._target.tokenizer.clashes(tokenizer))
        return self._draft

    def _start_writer(self, config: DecoderConfig, fleet: Fleet, layout: Layout) -> tuple[Voice, Mailroom]:
        """Its text is kept, so it is quantised only on request."""
        voice, quantization = self._voice(config), {"target": config.quantization.get("draft")}
        changes: dict[str, Any] = {"draft": config.draft, "method": "plain", "quantization": quantization}
        own = replace(self.engine_config(config), **changes).with_draft_as_model()
        self._writer = self._writer or Fleet(own, voice.tokenizer, fleet.rigging, beside=fleet)
        self._writer.start(own, {"target": replace(layout["writer"], role="target")})
        self.loaded["writer"] = self._writer.loaded["target"]
        return _as_loaded(voice, self._writer), Mailroom(self._writer)

    def _start_scorers(self, config: DecoderConfig, settings: ScorerSettings, fleet: Fleet, seats: Layout) -> Scorers:
        if self._scorers and self._scorers[0] != (settings, seats):
            self._scorers[1].close()
            self._scorers = None
        self._scorers = self._scorers or ((settings, seats), Scorers(config, settings, fleet.placement, seats))
        scorers = self._scorers[1]
        scorers.reset()
        self.loaded |= scorers.loaded
        return scorers


def _as_loaded(voice: Voice, fleet: Fleet) -> Voice:
    """An actor sizes its own cache, which may hold less than the model's window."""
    slots = min(loaded.cache_tokens for name, loaded in fleet.loaded.items() if name != "draft")
    return replace(voice, window=min(voice.window, slots), flops=fleet.loaded["target"].flops_per_token)


def _is_scored(method: Method, config: DecoderConfig) -> bool:
    return method.reward != "unused" and bool(config.reward)


def _settings(options: ScorerSettings) -> ScorerSettings:
    return ScorerSettings(**{field.name: getattr(options, field.name) for field in fields(ScorerSettings)})
