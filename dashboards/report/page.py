"""Writes the report of a bench or a sweep: one self-contained page, and its tables and charts as files."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from outrider.dashboards import formatting
from outrider.dashboards.answers import current_row
from outrider.dashboards.cut_replies import without_cut_scores
from outrider.dashboards.precision import trials_over_limit
from outrider.dashboards.recommendation import Recommendation, recommend
from outrider.dashboards.report import charts
from outrider.dashboards.report.latex import choose_columns, latex_table
from outrider.dashboards.report.plotting import PALETTE, RenderedChart
from outrider.dashboards.report.tables import ReportTable, build_tables, failure_table
from outrider.dashboards.templating import render
from outrider.platform.core.files import write_atomically
from outrider.tuning.bench.comparison import TARGET, SampleOutput, tied_with_winner
from outrider.tuning.cost import ROLES
from outrider.tuning.method_config import BASELINE
from outrider.tuning.output.names import PAGE
from outrider.tuning.results.files import has_text, without_credentials, without_text
from outrider.tuning.results.schema import Results

_MAX_ROWS, _MAX_SAMPLES, _MAX_TOKENS, _MAX_PROMPT_CHARACTERS = 1000, 24, 1024, 2000


def write_report(
    results: Results, folder: Path, with_text: bool = True, address: str | None = None, tex_columns: Sequence[str] = ()
) -> list[str]:
    """Writes into an empty folder, such as `OutputFolder.replacing` gives, and returns the names of the files.

    `address` is where the results are saved, for the serve command. `tex_columns` are those of tables/methods.tex.
    """
    results = results if with_text else without_text(results)
    recommendation, results = recommend(results, address), without_cut_scores(results)
    tables, files = build_tables(results), dict[str, bytes]()
    best = recommendation.row.method if recommendation.row else None
    for name, table in tables.items():
        tex = latex_table(choose_columns(table, tex_columns), best) if name == "methods" else latex_table(table)
        files |= {f"tables/{name}.csv": _encoded(table.csv()), f"tables/{name}.tex": _encoded(tex)}
    rendered = charts.ReportCharts(results).render()
    files[PAGE] = _encoded(_page(results, recommendation, tables, rendered))
    for name, chart in rendered.items():
        files |= {f"figures/{name}.pdf": chart.pdf, f"figures/{name}.png": chart.png}
    for name, data in files.items():
        write_atomically(folder / name, data)
    return list(files)


def _page(
    results: Results, recommendation: Recommendation, tables: dict[str, ReportTable], rendered: dict[str, RenderedChart]
) -> str:
    final, colour = results.final, charts.ReportCharts(results).colour
    first = recommendation.row and recommendation.row.method
    samples = sorted(final.samples, key=lambda sample: (sample.method == BASELINE, sample.method != first))
    sources = dict.fromkeys(source for sample in samples for each in sample.rounds for _, source in each.tokens)
    variables = {light: name for name, (light, _) in PALETTE.items()}
    return render(
        "report.html",
        results=results,
        basis=results.basis,
        facts=_facts(results),
        recommendation=recommendation,
        badges=_badges(results),
        colour=lambda method: variables[colour(method)],
        palette=PALETTE,
        tables=tables,
        failures=failure_table(results),
        charts=rendered,
        over_limit=trials_over_limit(results),
        replies=[_sample_view(sample) for sample in samples[:_MAX_SAMPLES] if sample.rounds],
        sources={name: "c1" if name == "copy" else "c0" for name in sources if name != TARGET},  # as in the playground
        states=Counter(trial.state for trial in results.trials),
        with_text=has_text(results),
        max_rows=_MAX_ROWS,
        max_tasks=charts.MAX_TASKS,
        formatting=formatting,
        as_yaml=lambda values: without_credentials(yaml.safe_dump(values, sort_keys=False, allow_unicode=True)),
    )


def _facts(results: Results) -> list[str]:
    conditions = results.final.conditions
    target, draft, reward = (conditions.get("models", {}).get(role, {}) for role in ROLES)
    count, repeats = conditions.get("prompts", {}).get("count"), conditions.get("repeats")
    facts = [
        target.get("name"),
        draft.get("name") and f"draft {draft['name']}",
        reward.get("name") and f"reward {reward['name']}",
        target.get("hardware"),
        target.get("description"),
        conditions.get("load"),
        count and f"{count:,} prompt{'s' * (count != 1)}",
        repeats and f"{repeats} repeat{'s' * (repeats != 1)}",
    ]
    return [fact for fact in facts if fact]


def _badges(results: Results) -> dict[str, list[str]]:
    """The badges that are shown beside each row's name."""
    final = results.final
    has_winner = final.rows and final.winner.method not in final.faults
    members = {
        "best": [final.winner.method] if has_winner else [],
        "runs today": [current.method] if (current := current_row(final)) else [],
        "tie": [row.method for row in tied_with_winner(final)],
        "lossy": final.lossy,
        "server": final.conditions.get("endpoint", ()),
        "not counted": final.faults,
    }
    return {row.method: [badge for badge, names in members.items() if row.method in names] for row in final.rows}


def _sample_view(sample: SampleOutput) -> dict[str, Any]:
    tokens = [
        {"text": text, "source": source, "round": number, "opens": place == 0}
        for number, each in enumerate(sample.rounds, 1)
        for place, (text, source) in enumerate(each.tokens)
    ]
    cut = len(sample.prompt) - _MAX_PROMPT_CHARACTERS
    return {
        "method": sample.method,
        "prompt": f"… {sample.prompt[cut:]}" if cut > 0 else sample.prompt,
        "tokens": tokens[:_MAX_TOKENS],
        "count": len(tokens),
        "rounds": len(sample.rounds),
        "supplied": Counter(token["source"] for token in tokens),
    }


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
