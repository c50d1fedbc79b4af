"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes, which lm-eval reads."""

from dataclasses import dataclass

from outrider.platform.errors import InputError
from outrider.platform.long_text import decode_in_slices
from outrider.platform.requests import ChatRequest
from outrider.platform.requests.fields import read_fields, refuse_unsupported
from outrider.platform.schema import Checked
from outrider.serve.api.body import Body
from outrider.serve.api.errors import Json
from outrider.serve.api.large_json import LargeJson, TextInParts
from outrider.serve.api.model import Model


@dataclass(frozen=True)
class _Text(Checked):
    prompt: str
    add_special_tokens: bool = True


def tokenize(model: Model, body: Body, tenant: str | None) -> LargeJson:
    """Tokenises a text or a chat, even one longer than the window, so that a client can find where to cut."""
    refuse_unsupported(body)
    if body.get("messages") is None:
        text = read_fields(_Text, body, "The request")
        ids = model.tokenizer.encode(text.prompt, text.add_special_tokens)
    else:
        chat = ChatRequest.read(body | {"prompt": None}, model.limits)
        ids = model.tokenizer.encode(model.decoder.requests.render(chat), chat.add_special_tokens)
    return LargeJson({"tokens": ids, "count": len(ids), "max_model_len": model.decoder.window})


def detokenize(model: Model, body: Body, tenant: str | None) -> LargeJson:
    ids, vocabulary = body.get("tokens", 0), model.checkpoint.vocabulary
    if not isinstance(ids, list) or not all(
        type(id) in (int, float) and 0 <= id < vocabulary and not id % 1 for id in ids
    ):
        raise InputError(f"tokens must be a list of ids from 0 to {vocabulary - 1}.", key=("tokens",))
    slices = decode_in_slices(lambda some: model.tokenizer.spell(list(map(int, some))), ids)
    return LargeJson({"prompt": TextInParts(slices)})


def tokenizer_info(model: Model) -> Json:
    stock = model.checkpoint.stock_tokenizer
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token", "chat_template")
    return Json({name: getattr(stock, name, None) for name in names} | {"max_model_len": model.decoder.window})
