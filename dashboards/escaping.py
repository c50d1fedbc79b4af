"""Escapes users' text for a terminal, a page or a table, where it must not act as a control sequence."""

import re

# Control characters other than a tab or a line's end, marks that reverse the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text with each such character spelled out, as \x1b is."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
