"""Chooses the rows of a prompt file that a command runs, and checks them against a model before any weights load."""

from collections.abc import Callable, Sequence
from itertools import islice

from outrider.pipelines.decoder import Decoder
from outrider.platform.core.errors import InputError
from outrider.platform.data.uris import redacted
from outrider.platform.prompts import Prompt, PromptFile, length_traces, load_prompts
from outrider.platform.prompts.loader import BadRow
from outrider.platform.prompts.source import decode, read_bytes
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench.workload import LoadPattern, logged_arrival_times
from outrider.tuning.evaluation.scoring import AnswerScorer

PromptFilter = Callable[[Prompt], bool]

_MAX_EXTRA_ROWS_CHECKED = 20_000  # of the rows that were not chosen
_MAX_TRACE_TEXT_CHARACTERS = 4_000_000  # that are tokenised: about a million tokens
_TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def check_measurable(file: PromptFile, load: LoadPattern, scoring: AnswerScorer) -> PromptFile:
    """The file with two more kinds of bad row: those that lack a time that the load needs, or a usable scorer."""

    def check(prompt: Prompt) -> None:
        if load.arrivals:
            logged_arrival_times([prompt])
        if scoring.name or prompt.scorer:
            scoring.scorer_for(prompt)

    return file.checked(check)


def select_prompts(
    file: PromptFile,
    choose: Callable[[PromptFilter], Sequence[list[Prompt]]],
    decoder: Decoder,
    params: SamplingParams,
    *,
    raw: bool = False,
    trace_text: str | None = None,
) -> tuple[list[list[Prompt]], int]:
    """The groups of prompts that `choose` picks among the usable ones, and how many bad rows were skipped.

    The rows that the model cannot take are listed with the file's other bad rows. A trace's rows are given text.
    """
    if trace_text and not file.is_trace:
        raise InputError(f"--trace-text fills a length trace, and {file.name} has text of its own. Leave it out.")
    causes: dict[int, BadRow | None] = {}

    def usable(prompt: Prompt) -> bool:
        if id(prompt) not in causes:
            causes[id(prompt)] = _check_row(prompt, decoder, params, raw)
        return causes[id(prompt)] is None

    groups = choose(usable)
    if not file.skip_bad_rows and (file.bad_rows or any(causes.values())):  # so that one error lists them all
        for prompt in islice((own for own in file.prompts if id(own) not in causes), _MAX_EXTRA_ROWS_CHECKED):
            usable(prompt)
    skipped = file.report_bad_rows(filter(None, causes.values()), none_left=not any(groups))
    if not file.is_trace:
        return list(groups), skipped

    def encode(text: str) -> list[int]:
        return decoder.tokenizer.encode(text[:_MAX_TRACE_TEXT_CHARACTERS], special_tokens=False)

    chosen = {id(prompt): prompt for group in groups for prompt in group}
    text = _read_trace_text(trace_text) if trace_text else None
    filled = dict(zip(chosen, length_traces.fill_traces(list(chosen.values()), encode, text), strict=True))
    return [[filled[id(prompt)] for prompt in group] for group in groups], skipped


def _check_row(prompt: Prompt, decoder: Decoder, params: SamplingParams, raw: bool) -> BadRow | None:
    if prompt.lengths:
        if (total := prompt.lengths.input_length + (prompt.max_tokens or 0)) <= decoder.max_model_len:
            return None
        cause = (
            f"The request has {total:,} tokens with its reply, and the model's window holds {decoder.max_model_len:,}."
        )
        return BadRow(prompt.where, cause)
    try:
        decoder.make_job(prompt, params, raw)
    except InputError as error:
        return BadRow.of(prompt, error)
    return None


def _read_trace_text(path: str) -> str:
    """A text file as it is, or the prompts and replies of a table."""
    name = redacted(path)
    if not name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES):
        return decode(read_bytes(path, name), name)
    parts = (
        part
        for prompt in load_prompts(path)
        for part in (prompt.text, *(message["content"] for message in prompt.messages or ()), prompt.reference)
    )
    return "\n\n".join(dict.fromkeys(filter(None, parts)))
