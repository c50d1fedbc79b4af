"""/tokenize, /detokenize and /tokenizer_info, in vLLM's formats, which lm-eval reads."""

from dataclasses import dataclass

from outrider.platform.core.errors import InputError
from outrider.platform.requests import ChatRequest
from outrider.platform.requests.fields import Body, read_fields, refuse_unsupported
from outrider.platform.settings.schema import Checked
from outrider.platform.text.long_text import decode_in_slices
from outrider.serve.openai.json_response import JsonResponse, LargeJsonResponse, LazyString
from outrider.serve.openai.model import OpenAIModel


@dataclass(frozen=True)
class _Text(Checked):
    prompt: str
    add_special_tokens: bool = True


def tokenize(model: OpenAIModel, body: Body, tenant: str | None) -> LargeJsonResponse:
    """Tokenises a text or a chat, even beyond `max_model_len`, so that a client can find where to truncate it."""
    refuse_unsupported(body)
    if body.get("messages") is None:
        text = read_fields(_Text, body, "The request")
        ids = model.tokenizer.encode(text.prompt, text.add_special_tokens)
    else:
        chat = ChatRequest.read(body | {"prompt": None}, model.limits)
        ids = model.tokenizer.encode(model.decoder.request_processor.render(chat), chat.add_special_tokens)
    return LargeJsonResponse({"tokens": ids, "count": len(ids), "max_model_len": model.decoder.max_model_len})


def detokenize(model: OpenAIModel, body: Body, tenant: str | None) -> LargeJsonResponse:
    ids, vocab_size = body.get("tokens", 0), model.checkpoint.vocab_size
    if not isinstance(ids, list) or not all(
        type(id) in (int, float) and 0 <= id < vocab_size and not id % 1 for id in ids
    ):
        raise InputError(f"tokens must be a list of ids from 0 to {vocab_size - 1}.", key=("tokens",))
    slices = decode_in_slices(lambda some: model.tokenizer.decode_with_special_tokens(list(map(int, some))), ids)
    return LargeJsonResponse({"prompt": LazyString(slices)})


def tokenizer_info(model: OpenAIModel) -> JsonResponse:
    tokenizer = model.checkpoint.hf_tokenizer
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token", "chat_template")
    return JsonResponse(
        {name: getattr(tokenizer, name, None) for name in names} | {"max_model_len": model.decoder.max_model_len}
    )
