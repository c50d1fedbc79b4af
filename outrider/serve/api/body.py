"""A request's bytes, as JSON that is safe to work on."""

import reprlib
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from outrider.platform.errors import InputError
from outrider.platform.prompts.json_rows import nesting
from outrider.platform.requests import Limits
from outrider.serve.api.errors import Refusal

Body = dict[str, Any]


async def receive_body(request: Request, limits: Limits) -> bytes:
    declared = request.headers.get("content-length", "")
    chunks, size = [], 0
    try:
        if not (declared.isdecimal() and float(declared) > limits.body_bytes):
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limits.body_bytes:
                    break
            else:
                return b"".join(chunks)
    except ClientDisconnect:
        raise InputError("The connection closed before the request was whole.") from None
    problem = f"The request is over this server's limit of {limits.body_bytes:,} bytes (limits.body_bytes)."
    raise Refusal(problem, 413, "request_too_large")


def parse_object(data: bytes, limits: Limits, what: str = "The request") -> Body:
    """Unlike the standard parser, this one refuses NaN and half of a surrogate pair."""
    try:
        value = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object, not {reprlib.repr(value)}.")
    for name, field in value.items():
        limits.check("nesting", 1 + nesting(field), f"{what} has {{}} levels of JSON", name)
    return value
