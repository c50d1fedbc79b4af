"""Renders the Jinja templates in `templates/`, with every value escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from outrider.dashboards.escaping import printable


def render(template: str, **values: Any) -> str:
    environment = Environment(loader=PackageLoader("outrider.dashboards"), autoescape=True, undefined=StrictUndefined)
    return printable(environment.get_template(template).render(values))
