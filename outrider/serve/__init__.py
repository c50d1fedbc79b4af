"""Decoders on Ray Serve, behind the OpenAI API."""

from collections.abc import Mapping
from typing import Any

__all__ = ["build"]


def build(args: Mapping[str, Any]) -> Any:
    """The application, for `serve run` and `serve deploy`. It refuses bad arguments before any model loads."""
    from outrider.serve.deployment.application import (
        build_application,  # only now, since the rest of this package needs no Ray
    )
    from outrider.serve.settings import ServerSettings

    return build_application(ServerSettings.from_args(args))
