"""The top of a report: what to run, and every reason to doubt it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from outrider.dashboards import formatting
from outrider.tuning.bench.comparison import best_outrider_row, tied_with_winner
from outrider.tuning.bench.summary import SummaryRow
from outrider.tuning.results.schema import Results

_BASIS_WARNINGS = {
    "replayed": "Speeds are replayed: recorded replies were priced from this machine's cost curves, and not timed.",
    "predicted": "Speeds are predicted from stated costs, and were not timed on the machine that they describe.",
}


class MetricTile(NamedTuple):
    value: str
    name: str
    note: str


class Recommendation(NamedTuple):
    headline: str
    sentences: list[str]
    tiles: list[MetricTile]
    cautions: list[str]
    row: SummaryRow | None  # of what is recommended


def recommend(results: Results) -> Recommendation:
    final, cautions = results.final, list(_cautions(results))
    if results.kind == "sweep" and results.best is None:
        endpoints = final.conditions.get("endpoint", {})
        server_wins = final.rows and final.winner.method in endpoints
        sentences = [f"The running server, {final.winner.method}, did best."] if server_wins else []
        return Recommendation("Nothing met the constraints", sentences + results.advice, [], cautions, None)
    if not final.rows:
        return Recommendation("Nothing was compared", results.advice, [], cautions, None)
    row = best_outrider_row(final)
    sentences = formatting.findings(final) + results.advice
    return Recommendation(_headline(results, row), sentences, _tiles(results, row), cautions, row)


def _headline(results: Results, own: SummaryRow) -> str:
    final = results.final
    winner, plain = final.winner, final.rows[0]
    if winner is not own:
        who = "Your running server" if winner.method in final.conditions.get("endpoint", ()) else winner.method
        return f"{who} ties with {own.method}" if own in tied_with_winner(final) else f"{who} wins"
    if own is plain:
        return "Keep plain decoding"
    is_variant = results.kind == "sweep" and " (" in own.method  # such as "auto (second)"
    method = (results.best or {}).get("method", own.method) if is_variant else own.method
    return f"{method} ties with plain decoding" if plain in tied_with_winner(final) else f"Use {method}"


def _tiles(results: Results, row: SummaryRow) -> list[MetricTile]:
    plain, basis, objective = results.final.rows[0], results.basis, results.final.objective
    timed = "" if basis == "measured" else f", {basis}"

    def tile(name: str, form: str, suffix: str = "") -> MetricTile | None:
        beside = "" if row is plain else f"plain: {formatting.format_number(plain.metrics.get(name), form)}"
        return (
            MetricTile(format(row.metrics[name], form), formatting.metric_label(name) + suffix, beside)
            if name in row.metrics
            else None
        )

    interval = "95%: {:.2f} to {:.2f}".format(*row.speedup_interval) if row.speedup_interval else "no interval"
    guided = results.final.conditions.get("guided")
    usual = "gflops_per_reply" if guided else "tokens_per_pass"
    detail = objective if objective not in ("tokens_per_s", "speedup", "score") else usual
    tiles = [
        MetricTile(f"{row.speedup:.2f}x", f"speed-up{timed}", interval) if row.speedup and row is not plain else None,
        tile("tokens_per_s", ",.1f", timed),
        tile(detail, ",.2f", "" if detail in ("tokens_per_pass", "gflops_per_reply") else timed),
        MetricTile(f"{row.identical:.0%}", "identical replies", "to plain's")
        if row is not plain and not guided
        else None,
        tile("score", ".3f"),
    ]
    return [each for each in tiles if each]


def _cautions(results: Results) -> Iterator[str]:
    final = results.final
    if note := _BASIS_WARNINGS.get(results.basis):
        yield note
    yield from formatting.exclusions(final)
    for row in final.rows:
        if row.failed and row.method not in final.faults:
            yield f"{row.failed} of {row.method}'s requests failed, and are left out of its figures."
    if warning := formatting.looping_warning(final.rows):
        yield warning
    if errors := Counter(trial.error for trial in results.trials if trial.state == "FAIL"):
        commonest = str(errors.most_common(1)[0][0])[:300]
        yield f"{errors.total():,} of {len(results.trials):,} trials failed. The commonest cause: {commonest}"
