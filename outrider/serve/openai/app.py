"""The application's routes and error handlers."""

import asyncio
import difflib
import logging
from collections.abc import Callable, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from outrider.dashboards.playground import PLAYGROUND_HEADERS, playground_page
from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.requests.fields import Body
from outrider.platform.requests.limits import DEFAULT_LIMITS, RequestLimits
from outrider.serve.backend import ServedModel, UnavailableError
from outrider.serve.metrics import ServerMetrics
from outrider.serve.openai.auth import Authenticator
from outrider.serve.openai.body import parse_json_object, receive_body
from outrider.serve.openai.chat import create_chat_completion
from outrider.serve.openai.completions import create_completion
from outrider.serve.openai.errors import error_response
from outrider.serve.openai.json_response import JsonResponse
from outrider.serve.openai.model import OpenAIModel, find_model
from outrider.serve.openai.threads import run_in_thread, while_connected
from outrider.serve.openai.tokenization import detokenize, tokenize, tokenizer_info

log = logging.getLogger(__name__)

Handler = Callable[[OpenAIModel, Body, str | None], Response]  # the last argument is the tenant

_CLIENT_CLOSED = 499  # nginx's status for a request whose client has disconnected
_MAX_PATH_CHARS = 200  # an error message quotes this many characters of a path
_POSTS: dict[str, Handler] = {
    "/v1/chat/completions": create_chat_completion,
    "/v1/completions": create_completion,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}


def create_app(
    models: Sequence[ServedModel],
    limits: RequestLimits = DEFAULT_LIMITS,
    api_keys: Sequence[str] = (),
    single_tenant: bool = False,
) -> Starlette:
    """Makes the ASGI application. With `api_keys`, every route but `/`, `/health` and `/metrics` needs a key.

    With `single_tenant`, all callers share cached prefixes and learned drafts, and replies report their cache hits.
    """
    if not models or len({served.name for served in models}) < len(models):
        raise InputError("A server needs at least one model, and each needs a name of its own.")
    for served in models:
        if sampling := served.decoder.request_processor.checkpoint_sampling:
            values = ", ".join(f"{name}={value}" for name, value in sampling.items())
            log.warning(
                "%s: its generation_config.json sets the defaults %s. A request's own values win.", served.name, values
            )
    api = _Api(models, limits, Authenticator(api_keys, single_tenant))
    routes = [
        *(Route(path, partial(api.post, handler), methods=["POST"]) for path, handler in _POSTS.items()),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.show_model),
        Route("/tokenizer_info", api.tokenizer_info),
        Route("/health", api.health),
        Route("/metrics", api.metrics),
        Route("/", api.playground),
    ]
    handlers = {
        OutriderError: _handle_error,
        Exception: _handle_error,
        HTTPException: partial(_handle_route_error, routes),
    }
    return Starlette(routes=routes, exception_handlers=handlers)  # type: ignore[arg-type]


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _handle_route_error(routes: Sequence[Route], request: Request, error: HTTPException) -> Response:
    """Answers a 405 with the route's method, and a 404 with the route whose path is nearest."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))[:_MAX_PATH_CHARS]
    shown = {route.path_format: f"{min(route.methods or ())} {route.path_format}" for route in routes}
    if error.status_code == 405:
        allowed = min((error.headers or {})["Allow"].split(", "))
        error.detail = f"{path} takes {allowed}, not {request.method}."
    elif nearest := difflib.get_close_matches(path, shown, 1, cutoff=0.75):
        error.detail = f"This server has no route {path}. Did you mean {shown[nearest[0]]}?"
    else:
        error.detail = f"This server has no route {path}. It has {', '.join(shown.values())}."
    return error_response(error)


class _Api:
    def __init__(self, models: Sequence[ServedModel], limits: RequestLimits, authenticator: Authenticator) -> None:
        self._limits, self._authenticator = limits, authenticator
        self._metrics, self._page = ServerMetrics(), playground_page()
        self._models = [OpenAIModel(self._metrics.instrument(served), limits) for served in models]

    async def post(self, handler: Handler, request: Request) -> Response:
        tenant = self._authenticate(request)
        data = await receive_body(request, self._limits)

        def prepare() -> Response:
            body = parse_json_object(data, self._limits)
            return handler(find_model(self._models, body.get("model")), body, tenant)

        response = await while_connected(run_in_thread(prepare, len(data)), request.receive)
        return response or Response(status_code=_CLIENT_CLOSED)

    async def list_models(self, request: Request) -> Response:
        self._authenticate(request)
        return JsonResponse({"object": "list", "data": [model.card for model in self._models]})

    async def show_model(self, request: Request) -> Response:
        self._authenticate(request)
        return JsonResponse(find_model(self._models, request.path_params["name"]).card)

    async def tokenizer_info(self, request: Request) -> Response:
        self._authenticate(request)
        return tokenizer_info(find_model(self._models, request.query_params.get("model")))

    async def health(self, request: Request) -> Response:
        stats = await asyncio.gather(*(model.backend.scheduler_stats() for model in self._models))
        if down := [model.name for model, engines in zip(self._models, stats, strict=True) if not engines]:
            raise UnavailableError(f"No engine is working for: {', '.join(down)}.")
        return JsonResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(await self._metrics.render(), media_type=ServerMetrics.CONTENT_TYPE)

    async def playground(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers=PLAYGROUND_HEADERS)

    def _authenticate(self, request: Request) -> str | None:
        return self._authenticator.tenant(request.headers.get("authorization", ""))
