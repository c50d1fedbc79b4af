"""The OpenAI API as an ASGI application, over any `EngineBackend`. Nothing here imports Ray."""

from outrider.serve.openai.app import create_app

__all__ = ["create_app"]
