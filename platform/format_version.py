"""The one check that a stored file does not come from a later release."""

from outrider.platform.errors import InputError


def refuse_newer_version(name: object, found: object, newest: int) -> None:
    """`found` is the file's format version, as a number or as text. The caller deals with one that is neither."""
    if (text := str(found)).isdecimal() and float(text) > newest:
        raise InputError(
            f"{name} has format version {text}, and this outrider reads up to {newest}. Upgrade outrider to use it."
        )
