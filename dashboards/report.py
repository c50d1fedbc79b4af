"""A sweep's report: one page with no outside assets."""

from typing import TYPE_CHECKING

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from outrider.dashboards import figures

if TYPE_CHECKING:
    from outrider.tuning.sweep.run import Outcome


def sweep_report(outcome: "Outcome") -> str:
    pages = Environment(loader=PackageLoader("outrider.dashboards"), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("sweep.html").render(
        outcome=outcome,
        figures=figures,
        fastest=max(row.tokens_per_s or 0 for row in outcome.final.rows) or 1,
        trials=sorted(outcome.trials, key=lambda trial: -(trial["tokens_per_s"] or 0)),
        best=yaml.safe_dump(outcome.best.values(), sort_keys=False),
        conditions=yaml.safe_dump(outcome.final.conditions, sort_keys=False),
    )
