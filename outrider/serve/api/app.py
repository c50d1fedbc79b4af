"""The routes."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from outrider.dashboards.playground import PLAYGROUND_HEADERS, playground_page
from outrider.platform.errors import InputError, OutriderError
from outrider.platform.requests import Limits
from outrider.serve.api.body import Body, parse_object, receive_body
from outrider.serve.api.chat import chat
from outrider.serve.api.completions import complete
from outrider.serve.api.errors import Json, error_response
from outrider.serve.api.keys import Keys
from outrider.serve.api.model import Model, find_model
from outrider.serve.api.tokens import detokenize, tokenize, tokenizer_info
from outrider.serve.backend import Served, Unavailable
from outrider.serve.metrics import Metrics

Handler = Callable[[Model, Body, str], Response]  # the last is the tenant

_POSTS: dict[str, Handler] = {
    "/v1/chat/completions": chat,
    "/v1/completions": complete,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}
_USUAL_LIMITS = Limits()


def create_app(models: Sequence[Served], limits: Limits = _USUAL_LIMITS, api_keys: Sequence[str] = ()) -> Starlette:
    """With `api_keys`, every route but `/`, `/health` and `/metrics` needs one of them."""
    if not models or len({served.name for served in models}) < len(models):
        raise InputError("A server needs at least one model, and each needs a name of its own.")
    api = _Api(models, limits, Keys(api_keys))
    routes = [
        *(Route(path, partial(api.post, handler), methods=["POST"]) for path, handler in _POSTS.items()),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.show_model),
        Route("/tokenizer_info", api.tokenizer_info),
        Route("/health", api.health),
        Route("/metrics", api.metrics),
        Route("/", api.playground),
    ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((OutriderError, HTTPException, Exception), _fail))


async def _fail(request: Request, error: Exception) -> Response:
    return error_response(error)


class _Api:
    def __init__(self, models: Sequence[Served], limits: Limits, keys: Keys) -> None:
        self._limits, self._keys, self._metrics, self._page = limits, keys, Metrics(), playground_page()
        self._models = [Model(self._metrics.watch(served), limits) for served in models]

    async def post(self, handler: Handler, request: Request) -> Response:
        tenant = self._admit(request)
        data = await receive_body(request, self._limits)

        def prepare() -> Response:
            body = parse_object(data, self._limits)
            return handler(find_model(self._models, body.get("model")), body, tenant)

        return await asyncio.to_thread(prepare)  # a long prompt or a large schema must not stall the streams

    async def list_models(self, request: Request) -> Response:
        self._admit(request)
        return Json({"object": "list", "data": [model.card for model in self._models]})

    async def show_model(self, request: Request) -> Response:
        self._admit(request)
        return Json(find_model(self._models, request.path_params["name"]).card)

    async def tokenizer_info(self, request: Request) -> Response:
        self._admit(request)
        return tokenizer_info(find_model(self._models, request.query_params.get("model")))

    async def health(self, request: Request) -> Response:
        loads = await asyncio.gather(*(model.backend.loads() for model in self._models))
        if down := [model.name for model, engines in zip(self._models, loads, strict=True) if not engines]:
            raise Unavailable(f"No engine is working for: {', '.join(down)}.")
        return Json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(await self._metrics.render(), media_type=Metrics.CONTENT_TYPE)

    async def playground(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers=PLAYGROUND_HEADERS)

    def _admit(self, request: Request) -> str:
        return self._keys.tenant(request.headers.get("authorization", ""))
