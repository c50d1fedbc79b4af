"""Other layouts of a chat request, rewritten as OpenAI's Chat Completions: ShareGPT's tool turns, and Responses."""

import json
import reprlib
from typing import Any

from outrider.platform.errors import InputError
from outrider.platform.prompts.json_rows import embedded_json
from outrider.platform.prompts.rows import Fields

_RESPONSES_ONLY = ("input", "instructions", "text", "prompt", "conversation")
# Fields of a Responses request that change the reply, and that Chat Completions has no field for.
_RESPONSES_UNUSED = ("previous_response_id", "conversation", "prompt", "max_tool_calls")


def chat_messages(messages: object) -> object:
    """The messages with ShareGPT's `function_call` turns as tool calls, and the turns that answer them given ids."""
    if not isinstance(messages, list):
        return messages
    converted, unanswered = [], list[str]()
    for number, message in enumerate(messages, 1):
        role = message.get("from") or message.get("role") if isinstance(message, dict) else None
        if role in ("function_call", "tool_call"):
            calls = _sharegpt_calls(message.get("value") or message.get("content"), number)
            message, unanswered = {"role": "assistant", "tool_calls": calls}, [call["id"] for call in calls]
        elif role in ("observation", "function_response", "tool_response", "tool") and unanswered:
            content = message.get("value") or message.get("content")
            message = {"role": "tool", "content": content, "tool_call_id": unanswered.pop(0)}
        converted.append(message)
    return converted


def _sharegpt_calls(value: object, number: int) -> list[dict[str, Any]]:
    value = embedded_json(value)
    calls: list[Any] = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise InputError(
            f'Message {number} is a tool call, but holds {reprlib.repr(value)}. Write it as {{"name": ..., '
            '"arguments": {...}}.'
        )
    # Mistral's template takes only ids of nine letters and digits.
    return [_call(f"c{number:05d}{i:03d}", call["name"], call.get("arguments")) for i, call in enumerate(calls)]


def _call(id: object, name: object, arguments: object) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False, default=str)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def chat_tool(tool: object) -> object:
    """A tool, or a choice of one, with its function nested. ShareGPT and Responses write the function flat."""
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    names = {"input_schema": "parameters"}  # Anthropic's word
    return {"type": "function", "function": {names.get(key, key): own for key, own in tool.items() if key != "type"}}


def is_responses_request(fields: Fields, route: str, wrapped: bool) -> bool:
    if route or "input" not in fields:
        return route.endswith("/responses")
    is_embedding = "embed" in str(fields.get("model")) or "encoding_format" in fields
    has_prompt = any(
        isinstance(fields.get(key), str | list) for key in ("messages", "prompt", "question", "instruction", "text")
    )
    return (wrapped or "model" in fields or "instructions" in fields) and not (is_embedding or has_prompt)


def from_responses(fields: Fields) -> tuple[Fields, list[str]]:
    """A Responses request as a chat request, and the names of the fields that have no place in one."""
    chat = {key: value for key, value in fields.items() if key not in _RESPONSES_ONLY}
    unused = [key for key in _RESPONSES_UNUSED if fields.get(key)]
    items = embedded_json(fields.get("input"))
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        items = [{"role": "user", "content": fields.get("input")}]
    system = [{"role": "system", "content": fields["instructions"]}] if fields.get("instructions") else []
    chat["messages"] = system + _responses_messages(items, unused)

    text = embedded_json(fields.get("text"))
    text = text if isinstance(text, dict) else {}
    chat["verbosity"] = text.get("verbosity")
    if isinstance(format := text.get("format"), dict):
        schema = {key: value for key, value in format.items() if key != "type"}
        chat["response_format"] = {"type": format.get("type")} | ({"json_schema": schema} if schema else {})
    if isinstance(tools := embedded_json(fields.get("tools")), list):
        kinds = [tool.get("type", "function") if isinstance(tool, dict) else "function" for tool in tools]
        chat["tools"] = [tool for tool, kind in zip(tools, kinds, strict=True) if kind == "function"]
        unused += ["built-in tools"] * (len(chat["tools"]) < len(tools))
    return chat, unused


def _responses_messages(items: list[dict[str, Any]], unused: list[str]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            call = _call(item.get("call_id"), item.get("name"), item.get("arguments"))
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        else:
            unused.append("input items other than messages and function calls")
    return messages
