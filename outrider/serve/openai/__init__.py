"""The OpenAI API over any backend, as an ASGI application. Nothing here knows of Ray."""

from outrider.platform.requests import RequestLimits
from outrider.serve.openai.app import create_app

__all__ = ["RequestLimits", "create_app"]
