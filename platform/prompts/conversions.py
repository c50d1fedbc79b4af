"""The layouts of ShareGPT, LangChain and the Responses API, rewritten as OpenAI's Chat Completions."""

import json
import reprlib
from typing import Any

from outrider.platform.core.errors import InputError
from outrider.platform.prompts.json_rows import embedded_json
from outrider.platform.prompts.rows import Fields

_RESPONSES_ONLY = ("input", "instructions", "text", "prompt", "conversation")
# Fields of a Responses request that change the reply, and that Chat Completions has no field for.
_RESPONSES_UNUSED = ("previous_response_id", "conversation", "prompt", "max_tool_calls")


def chat_messages(messages: object) -> object:
    """LangChain's and ShareGPT's messages as OpenAI's. ShareGPT's tool calls and their results are given ids."""
    if not isinstance(messages, list):
        return messages
    converted, unanswered = [], list[str]()
    for number, message in enumerate(map(_from_langchain, messages), 1):
        role = message.get("from") or message.get("role") if isinstance(message, dict) else None
        if role in ("function_call", "tool_call"):
            calls = _sharegpt_calls(message.get("value") or message.get("content"), number)
            message, unanswered = {"role": "assistant", "tool_calls": calls}, [call["id"] for call in calls]
        elif role in ("observation", "function_response", "tool_response", "tool") and unanswered:
            content = message.get("value") or message.get("content")
            message = {"role": "tool", "content": content, "tool_call_id": unanswered.pop(0)}
        converted.append(message)
    return converted


def _from_langchain(message: object) -> Any:
    """Reads what `model_dump`, `messages_to_dict` and `dumpd` write. Any other message is unchanged."""
    if not isinstance(message, dict):
        return message
    own = next((message[key] for key in ("data", "kwargs") if isinstance(message.get(key), dict)), message)
    kind = message.get("role") or own.get("type") or message.get("type")
    if "from" in message or kind not in (("ai",) if "role" in message else ("system", "human", "ai", "tool")):
        return message
    calls = own.get("tool_calls")
    if isinstance(calls, list) and all(isinstance(call, dict) and "args" in call for call in calls):
        own = own | {"tool_calls": [_call(call.get("id"), call.get("name"), call["args"]) for call in calls]}
    return own | {"role": "assistant" if kind == "ai" else kind}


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
    if tool.get("type") not in (None, "function", "tool") and "input_schema" not in tool:  # it is no function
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
        item = _from_langchain(item)
        kind = "message" if "role" in item else item.get("type") or "message"
        if kind == "message":
            messages.append(dict(item))  # Langfuse's `input` holds chat messages, with their tool calls
        elif kind == "function_call":
            if not messages or messages[-1].get("role") != "assistant":
                messages.append({"role": "assistant"})
            call = _call(item.get("call_id"), item.get("name"), item.get("arguments"))
            if not isinstance(messages[-1].get("tool_calls"), list):
                messages[-1]["tool_calls"] = []
            messages[-1]["tool_calls"].append(call)
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        else:
            unused.append("input items other than messages and function calls")
    return messages
