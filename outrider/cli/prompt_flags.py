"""The flags of every command that reads a prompt file."""

import functools
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from typer import Option

from outrider.cli.flags import SamplingFlags, only_given

if TYPE_CHECKING:
    from outrider.pipelines.decoder import Decoder
    from outrider.platform.config import DecoderConfig
    from outrider.platform.prompts import Prompt, PromptFile
    from outrider.platform.sampling.params import SamplingParams
    from outrider.tuning.bench.prompt_selection import PromptFilter
    from outrider.tuning.bench.workload import LoadPattern, Workload
    from outrider.tuning.evaluation.scoring import AnswerScorer

_prompts = functools.partial(Option, rich_help_panel="Prompts", show_default=False)

Encoding = Annotated[
    str | None, _prompts(metavar="NAME", help="The file's text encoding, such as cp1250. By default it is detected.")
]
SkipBadRows = Annotated[
    bool, _prompts("--skip-bad-rows", help="Skip and count the rows that cannot be used, in place of an error.")
]


@dataclass(frozen=True)
class PromptFlags:
    prompts: Annotated[
        str | None, _prompts(metavar="FILE", help="Prompts, a request log or a trace: text, JSON(L), CSV or Parquet.")
    ] = None
    column: Annotated[str | None, _prompts(help="The field that holds the prompt.")] = None
    limit: Annotated[int | None, _prompts(min=1, help="Use this many, spread over the categories.")] = None
    raw: Annotated[bool, _prompts("--raw", help="Use no chat template.")] = False
    encoding: Encoding = None
    skip_bad_rows: SkipBadRows = False
    trace_text: Annotated[
        str | None, _prompts(metavar="FILE", help="The text that fills a trace which has lengths but no prompts.")
    ] = None

    def resolve(self, sampling: SamplingFlags, built_in: int | None = None) -> "PromptFile":
        """Reads the file, or else `built_in` of the package's own prompts. `fitting` then reports the bad rows."""
        from outrider.platform.prompts import BUILT_IN, read_prompt_file, sample_prompts

        if self.prompts:
            options = {name: getattr(self, name) for name in ("column", "encoding", "raw", "skip_bad_rows")}
            file = read_prompt_file(self.prompts, **options)
        else:
            file = read_prompt_file(BUILT_IN, column=self.column)
            file = replace(file, prompts=sample_prompts(file.prompts, self.limit or built_in))
        settings = only_given(vars(sampling))
        return file.map(lambda prompt: prompt.overridden(**settings)) if settings else file

    def select(self, file: "PromptFile", decoder: "Decoder", params: "SamplingParams") -> list["Prompt"]:
        """The prompts to run. Every bad row is listed, with those that the model cannot take. No weights load."""
        return self._choose(file, decoder, params)[0]

    def workload(
        self,
        file: "PromptFile",
        decoder: "Decoder",
        params: "SamplingParams",
        load: "LoadPattern | None" = None,
        scorer: "AnswerScorer | None" = None,
    ) -> "Workload":
        """The prompts of `fitting` as a workload, for a command that times and scores them."""
        from outrider.tuning.bench.prompt_selection import check_measurable
        from outrider.tuning.bench.workload import ONE_AT_A_TIME, Workload
        from outrider.tuning.evaluation.scoring import AnswerScorer

        load = load or ONE_AT_A_TIME
        prompts, skipped = self._choose(check_measurable(file, load, scorer or AnswerScorer()), decoder, params)
        return Workload.build(decoder, prompts, params, load, self.raw, skipped)

    def for_training(self, sampling: SamplingFlags, config: "DecoderConfig") -> list["Prompt"]:
        """Every good prompt, so that a later run may raise the limit. A logged request takes the command's defaults."""
        file = replace(self, limit=None).resolve(sampling)
        file.require_text()
        file = file.map(lambda prompt: replace(prompt, server_defaults=False) if prompt.body else prompt)
        if not self.prompts:
            return file.prompts
        from outrider.pipelines.decoder import Decoder

        decoder = Decoder(replace(config, method="plain", options={}))
        if self.skip_bad_rows:  # which rows a run learns from must not depend on its limit
            return replace(self, limit=None).select(file, decoder, sampling.resolve())
        self.select(file, decoder, sampling.resolve())
        return file.prompts

    def _choose(self, file: "PromptFile", decoder: "Decoder", params: "SamplingParams") -> tuple[list["Prompt"], int]:
        from outrider.platform.prompts import sample_prompts
        from outrider.tuning.bench.prompt_selection import select_prompts

        if not self.prompts:  # the package's own prompts give way to a short window
            short = [
                own for own in file.prompts if len(decoder.tokenizer.encode(own.text or "")) < decoder.max_model_len / 2
            ]
            return short or file.prompts, 0

        def choose(usable: "PromptFilter") -> list[list["Prompt"]]:
            if file.is_trace:  # its first rows, which keep their pace and their shared prefixes
                return [list(islice(filter(usable, file.prompts), self.limit))]
            return [sample_prompts(file.prompts, self.limit, usable=usable)]

        [prompts], skipped = select_prompts(file, choose, decoder, params, raw=self.raw, trace_text=self.trace_text)
        return prompts, skipped
