"""The grammar of a reply, in llguidance's Lark: free reasoning, followed by JSON or by text and tool calls."""

import json

from outrider.platform.core.errors import InputError
from outrider.platform.requests.chat_format import END_THINK, PYTHON_TAG, THINK, ChatFormat, ReasoningState
from outrider.platform.requests.json_grammar import json_grammar
from outrider.platform.requests.limits import RequestLimits
from outrider.platform.requests.schemas import Schema, without_base
from outrider.platform.requests.tools import FunctionDefinition, ToolConfig

_TERMINALS = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,4}/"]


def reply_grammar(
    chat_format: ChatFormat,
    reasoning: ReasoningState,
    schema: Schema | None,
    tools: ToolConfig | None,
    limits: RequestLimits,
) -> str | None:
    if schema is None and tools is None:
        return None
    schemas = [function.parameters for function in (tools.functions if tools else ())] + [schema or {}]
    size = sum(len(_compact(each).encode(errors="replace")) for each in schemas if each)
    limits.check("schema_bytes", size, "The schemas take {} bytes", "tools" if tools else "response_format")
    return _GrammarWriter(chat_format).write(reasoning, schema, tools)


def _compact(schema: Schema) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


class _GrammarWriter:
    """Writes the rules of one reply's grammar.

    A marker such as `</think>` is a token in some vocabularies and ordinary text in others. As text it needs a lazy
    rule, which ends the preceding free text at the marker's first match.
    """

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._rules: list[str] = []

    def write(self, reasoning: ReasoningState, schema: Schema | None, tools: ToolConfig | None) -> str:
        start = [self._reasoning(reasoning), self._answer(schema, tools, gap="" if reasoning == "no" else "GAP? ")]
        markers = [THINK, END_THINK] * (reasoning != "no") + [self._format.tool_call_format.opener] * bool(tools)
        # A marker that is a token may not be spelt out, since the output parser would mistake that text for the token.
        spelt = " | ".join(json.dumps(marker) for marker in markers if marker in self._format.added_ids)
        text = f"TEXT: ANY & ~(ANY ({spelt}) ANY)" if spelt else "TEXT: ANY"
        return "\n".join([f"start: {' '.join(start)}", *self._rules, text, *_TERMINALS])

    def _reasoning(self, reasoning: ReasoningState) -> str:
        if reasoning == "no":
            return ""
        rest = self._up_to("TEXT", END_THINK)
        return rest if reasoning == "begun" else f"({self._up_to('GAP?', THINK)} {rest})?"

    def _answer(self, schema: Schema | None, tools: ToolConfig | None, gap: str) -> str:
        if tools is None:
            return gap + self._response(schema or {})
        fmt = self._format.tool_call_format
        tag = self._format.added_ids.get(PYTHON_TAG) if not fmt.follows_text else None
        before = "" if tag is None else f"<[{tag}]>? "
        if tools.required:
            return f"{gap}{before}{self._literal(fmt.opener)} {self._calls(tools)}"
        if schema is None:
            opening = self._up_to("TEXT" if fmt.follows_text else gap, fmt.opener)
            return f"(TEXT | {before}{opening} {self._calls(tools)})"
        if not fmt.follows_text:
            raise InputError(
                "This model writes a tool call as bare JSON, which cannot be told from a reply in response_format. "
                "Drop one of them, or set tool_choice to none or required.",
                key=("response_format",),
            )
        return f"{gap}({self._response(schema)} | {self._literal(fmt.opener)} {self._calls(tools)})"

    def _calls(self, tools: ToolConfig) -> str:
        """The grammar of the tool calls, from after their opening marker."""
        fmt = self._format.tool_call_format
        each = (
            f"{self._literal(fmt.head % function.name)} {self._arguments(function)}" for function in tools.functions
        )
        call = self._rule(f"({' | '.join(each)}) {self._literal(fmt.tail)}")
        more = f"({self._literal(fmt.between)} {call})*" if tools.parallel and fmt.between else ""
        return f"{self._literal(fmt.lead)} {call} {more} {self._literal(fmt.closer)}"

    def _response(self, schema: Schema) -> str:
        """The grammar of a `response_format`, whose keys come in the schema's order, as OpenAI promises."""
        try:
            return self._json(schema, strict=True, any_key_order=False)
        except InputError as error:
            raise InputError(f"The schema cannot be used: {error}", key=("response_format",)) from None

    def _arguments(self, function: FunctionDefinition) -> str:
        try:
            return self._json(function.schema, function.strict, any_key_order=True)
        except InputError as error:
            problem = f"The parameters of the function {function.name} cannot be used: {error}"
            raise InputError(problem, key=("tools",)) from None

    def _json(self, schema: Schema, strict: bool, any_key_order: bool) -> str:
        grammar = json_grammar(_compact(without_base(schema)), strict, any_key_order)
        if grammar.rules not in self._rules:
            self._rules.append(grammar.rules)
        return grammar.start

    def _up_to(self, before: str, marker: str) -> str:
        body = f"{before} {self._literal(marker)}"
        return body if marker in self._format.added_ids else self._rule(body, "[lazy]")

    def _literal(self, text: str) -> str:
        parts = self._format.split_at_markers(text)
        return " ".join(
            f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False) for part in parts
        )

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
