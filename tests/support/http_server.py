"""The HTTP application on a real socket, over engines in this process."""

import socket
import threading
from contextlib import ExitStack, contextmanager

import uvicorn

from outrider.pipelines.decoder import Decoder
from outrider.serve.async_engine import AsyncEngine
from outrider.serve.backend import ServedModel
from outrider.serve.openai import create_app


@contextmanager
def serve_asgi(app):
    """Yields the URL of an ASGI application. The socket listens at once, so there is nothing to wait for."""
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def running_engines(configs, max_queue=256):
    """Yields a `ServedModel` for each DecoderConfig of a mapping from model names."""
    with ExitStack() as stack:
        models = []
        for name, config in configs.items():
            engine = AsyncEngine(decoder := Decoder(config), max_queue)
            stack.callback(engine.close)
            models.append(ServedModel(name, decoder, engine))
        yield models


@contextmanager
def serving(configs, max_queue=256, **settings):
    """`with serving({"tiny": DecoderConfig(...)}) as url`. The settings are those of `create_app`."""
    with running_engines(configs, max_queue) as models, serve_asgi(create_app(models, **settings)) as url:
        yield url
