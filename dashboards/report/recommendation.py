"""The top of a report: what to run, and every reason to doubt it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from outrider.dashboards import formatting
from outrider.tuning.bench.comparison import best_outrider_row, tied_with_winner
from outrider.tuning.bench.summary import SummaryRow
from outrider.tuning.results.schema import Results

_BASIS_WARNINGS = {
    "replayed": "Speeds are replayed: recorded replies were given times from this machine's cost tables.",
    "predicted": "Speeds are predicted from stated costs, and were not timed on the machine that they describe.",
}


class MetricTile(NamedTuple):
    """One headline metric, with a note such as the baseline's value."""

    value: str
    name: str
    note: str


class Recommendation(NamedTuple):
    """The headline of a report, with its explanation, metrics and warnings."""

    headline: str
    sentences: list[str]
    tiles: list[MetricTile]
    cautions: list[str]
    row: SummaryRow | None  # the recommended method's row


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


def _headline(results: Results, best: SummaryRow) -> str:
    final = results.final
    winner, plain = final.winner, final.rows[0]
    if winner is not best:
        who = "Your running server" if winner.method in final.conditions.get("endpoint", ()) else winner.method
        return f"{who} ties with {best.method}" if best in tied_with_winner(final) else f"{who} wins"
    if best is plain:
        return "Keep plain decoding"
    is_variant = results.kind == "sweep" and " (" in best.method  # such as "auto (second)"
    method = (results.best or {}).get("method", best.method) if is_variant else best.method
    return f"{method} ties with plain decoding" if plain in tied_with_winner(final) else f"Use {method}"


def _tiles(results: Results, row: SummaryRow) -> list[MetricTile]:
    plain, basis, objective = results.final.rows[0], results.basis, results.final.objective
    timed = "" if basis == "measured" else f", {basis}"

    def tile(name: str, form: str, suffix: str = "") -> MetricTile | None:
        if name not in row.metrics:
            return None
        note = "" if row is plain else f"plain: {formatting.format_number(plain.metrics.get(name), form)}"
        return MetricTile(format(row.metrics[name], form), formatting.metric_label(name) + suffix, note)

    interval = "95%: {:.2f} to {:.2f}".format(*row.speedup_interval) if row.speedup_interval else "no interval"
    guided = results.final.conditions.get("guided")
    usual = "gflops_per_reply" if guided else "tokens_per_pass"
    detail = objective if objective not in ("tokens_per_s", "speedup", "score") else usual
    tiles = [
        MetricTile(f"{row.speedup:.2f}x", f"speed-up{timed}", interval) if row.speedup and row is not plain else None,
        tile("tokens_per_s", ",.1f", timed),
        tile(detail, ",.2f", "" if detail in ("tokens_per_pass", "gflops_per_reply") else timed),
        None if row is plain or guided else MetricTile(f"{row.identical:.0%}", "identical replies", "to plain's"),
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
        most_common = str(errors.most_common(1)[0][0])[:300]
        yield f"{errors.total():,} of {len(results.trials):,} trials failed. The most common cause: {most_common}"
