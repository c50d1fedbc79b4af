"""The self-contained page at a server's root, which runs the served method beside plain decoding."""

import base64
import hashlib

from outrider.dashboards.templating import render

_STYLE = render("playground.css")
_SCRIPT = "\n".join(map(render, ["playground.panel.js", "playground.js"]))


def _csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


PLAYGROUND_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src {_csp_hash(_SCRIPT)}; style-src {_csp_hash(_STYLE)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def playground_page() -> str:
    return render("playground.html", style=_STYLE, script=_SCRIPT)
