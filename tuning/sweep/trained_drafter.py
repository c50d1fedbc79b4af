"""Enters a newly trained drafter among a sweep's finalists. It runs in no trial, since it has seen those prompts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from outrider.pipelines.registry.method import requirements_of
from outrider.platform.config import DecoderConfig
from outrider.tuning.bench.comparison import Comparison
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.finalist_names import with_qualifier

_QUALIFIER = "trained drafter"


def uses_draft_model(config: MethodConfig, decoder: DecoderConfig) -> bool:
    draft = requirements_of(config.apply_to(decoder)).draft
    return draft.use != "unused" and not draft.in_target


def trained_finalists(
    finalists: Mapping[str, MethodConfig], sweep: SweepConfig, drafter: Path
) -> dict[str, MethodConfig]:
    """The best finalist that has a draft model, and the best of `auto`, each with the trained drafter in its place."""
    drafting = {n: c for n, c in finalists.items() if c.method in sweep.space and uses_draft_model(c, sweep.decoder)}
    names = [*drafting][:1] + [name for name, config in drafting.items() if config.method == "auto"][:1]
    return {
        with_qualifier(name, _QUALIFIER): replace(
            drafting[name], settings=drafting[name].settings | {"draft": str(drafter)}
        )
        for name in names
    }


def trained_drafter_note(comparison: Comparison) -> str:
    """A sentence on whether best.yaml has the trained drafter, with its tokens per pass beside the original's."""
    rows = {row.method: row for row in comparison.rows}
    originals = {with_qualifier(name, _QUALIFIER): row for name, row in rows.items()}
    if not (name := next((n for n in (comparison.winner.method, *rows) if n in originals), None)):
        return "The trained drafter is not used, since the best methods have no draft model."
    trained, original = rows[name], originals[name]
    verdict = "won on the holdout" if comparison.winner is trained else "did not win on the holdout, and is not used"
    if not (original.tokens_per_pass and trained.tokens_per_pass):
        return f"The trained drafter {verdict}."
    passes = f"{trained.tokens_per_pass:.2f} tokens a pass, and the original gave {original.tokens_per_pass:.2f}"
    return f"The trained drafter {verdict}. It gave {passes}."
