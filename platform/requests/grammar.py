"""What a reply must match, in llguidance's Lark: free reasoning, and then JSON, or text and tool calls."""

import json

from outrider.platform.core.errors import InputError
from outrider.platform.requests.chat_format import END_THINK, PYTHON_TAG, THINK, ChatFormat, ReasoningState
from outrider.platform.requests.json_grammar import json_grammar
from outrider.platform.requests.limits import RequestLimits
from outrider.platform.requests.schemas import Schema, without_base
from outrider.platform.requests.tools import FunctionDefinition, ToolConfig

_TERMINALS = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,4}/"]


def reply_grammar(
    dialect: ChatFormat,
    thinking: ReasoningState,
    schema: Schema | None,
    offer: ToolConfig | None,
    limits: RequestLimits,
) -> str | None:
    if schema is None and offer is None:
        return None
    schemas = [function.parameters for function in (offer.functions if offer else ())] + [schema or {}]
    size = sum(len(_compact(each).encode(errors="replace")) for each in schemas if each)
    limits.check("schema_bytes", size, "The schemas take {} bytes", "tools" if offer else "response_format")
    return _Grammar(dialect).write(thinking, schema, offer)


def _compact(schema: Schema) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


class _Grammar:
    """A marker is a token in some vocabularies and ordinary text in others. As text it needs a lazy rule, which ends
    the free text before it at the first match."""

    def __init__(self, dialect: ChatFormat) -> None:
        self._dialect = dialect
        self._rules: list[str] = []

    def write(self, thinking: ReasoningState, schema: Schema | None, offer: ToolConfig | None) -> str:
        start = [self._reasoning(thinking), self._answer(schema, offer, gap="" if thinking == "no" else "GAP? ")]
        markers = [THINK, END_THINK] * (thinking != "no") + [self._dialect.tool_call_format.opener] * bool(offer)
        # A marker that is a token may not be spelt out, since the reply's reader would take that for the token.
        spelt = " | ".join(json.dumps(marker) for marker in markers if marker in self._dialect.added_ids)
        text = f"TEXT: ANY & ~(ANY ({spelt}) ANY)" if spelt else "TEXT: ANY"
        return "\n".join([f"start: {' '.join(start)}", *self._rules, text, *_TERMINALS])

    def _reasoning(self, thinking: ReasoningState) -> str:
        if thinking == "no":
            return ""
        rest = self._up_to("TEXT", END_THINK)
        return rest if thinking == "begun" else f"({self._up_to('GAP?', THINK)} {rest})?"

    def _answer(self, schema: Schema | None, offer: ToolConfig | None, gap: str) -> str:
        if offer is None:
            return gap + self._response(schema or {})
        style = self._dialect.tool_call_format
        tag = self._dialect.added_ids.get(PYTHON_TAG) if not style.follows_text else None
        before = "" if tag is None else f"<[{tag}]>? "
        if offer.required:
            return f"{gap}{before}{self._literal(style.opener)} {self._calls(offer)}"
        if schema is None:
            opening = self._up_to("TEXT" if style.follows_text else gap, style.opener)
            return f"(TEXT | {before}{opening} {self._calls(offer)})"
        if not style.follows_text:
            raise InputError(
                "This model writes a tool call as bare JSON, which cannot be told from a reply in response_format. "
                "Drop one of them, or set tool_choice to none or required.",
                key=("response_format",),
            )
        return f"{gap}({self._response(schema)} | {self._literal(style.opener)} {self._calls(offer)})"

    def _calls(self, offer: ToolConfig) -> str:
        """The grammar of the tool calls, from after their opening marker."""
        style = self._dialect.tool_call_format
        each = (
            f"{self._literal(style.head % function.name)} {self._arguments(function)}" for function in offer.functions
        )
        call = self._rule(f"({' | '.join(each)}) {self._literal(style.tail)}")
        more = f"({self._literal(style.between)} {call})*" if offer.parallel and style.between else ""
        return f"{self._literal(style.lead)} {call} {more} {self._literal(style.closer)}"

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
        return body if marker in self._dialect.added_ids else self._rule(body, "[lazy]")

    def _literal(self, text: str) -> str:
        parts = self._dialect.split_at_markers(text)
        return " ".join(
            f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False) for part in parts
        )

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
