"""The server: the OpenAI API (`openai`), over engines (`async_engine`) that run on Ray Serve (`deployment`)."""

from collections.abc import Mapping
from typing import Any

__all__ = ["build"]


def build(args: Mapping[str, Any]) -> Any:
    """Builds the application for `serve run` and `serve deploy`. Bad arguments are refused before any model loads."""
    # Imported here, since the rest of this package needs no Ray.
    from outrider.serve.deployment.application import build_application
    from outrider.serve.settings import ServerSettings

    return build_application(ServerSettings.from_args(args))
