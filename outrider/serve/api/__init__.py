"""The OpenAI API over any backend, as an ASGI application. Nothing here knows of Ray."""

from outrider.platform.requests import Limits
from outrider.serve.api.app import create_app

__all__ = ["Limits", "create_app"]
