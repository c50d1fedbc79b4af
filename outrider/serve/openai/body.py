"""Receives a request's body and parses it as JSON, within the server's limits."""

import reprlib

import numpy as np
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from outrider.platform.core.errors import InputError
from outrider.platform.requests import RequestLimits
from outrider.platform.requests.fields import Body
from outrider.serve.openai.errors import APIError

_WHOLE_BODY_FACTOR = 1.5  # the whole request may have this many times the values of one field


async def receive_body(request: Request, limits: RequestLimits) -> bytes:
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
    raise APIError(problem, 413, "request_too_large")


def parse_json_object(data: bytes, limits: RequestLimits) -> Body:
    """Parses a body. Unlike the standard library's parser, it refuses NaN and half of a surrogate pair."""
    _check_structure(data, limits)
    try:
        value = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"The request is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"The request must be a JSON object, not {reprlib.repr(value)}.")
    return value


def _check_structure(data: bytes, limits: RequestLimits) -> None:
    """Counts objects, arrays and keys in the bytes. Parsing millions of them would hold the GIL for seconds."""
    limit = _WHOLE_BODY_FACTOR * limits.json_values
    if _containers_or_keys(data) <= limit:
        return
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    if (nodes := _containers_or_keys(outside_strings)) > limit:
        raise InputError(
            f"The request has {nodes:,} JSON containers or keys, "
            f"and this server takes {limits.json_values:,} values in a field (limits.json_values)."
        )


def _containers_or_keys(data: bytes) -> int:
    return max(data.count(b"{") + data.count(b"["), data.count(b":"))
