"""The page that a server shows at its root: the served method beside plain decoding. It has no outside assets."""

import base64
import hashlib

from outrider.dashboards.templating import render

_STYLE = render("playground.css")
_SCRIPT = "\n".join(map(render, ["playground.lane.js", "playground.js"]))


def _only(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


PLAYGROUND_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src {_only(_SCRIPT)}; style-src {_only(_STYLE)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def playground_page() -> str:
    return render("playground.html", style=_STYLE, script=_SCRIPT)
