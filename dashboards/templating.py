"""Pages are filled in from templates, and whatever goes into one is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from outrider.dashboards.escaping import printable


def render(template: str, **values: Any) -> str:
    pages = Environment(loader=PackageLoader("outrider.dashboards"), autoescape=True, undefined=StrictUndefined)
    return printable(pages.get_template(template).render(values))
