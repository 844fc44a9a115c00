"""The routes /tokenize, /detokenize and /tokenizer_info, with the same fields as in vLLM."""

from headrace.api.openai.bodies import TokenIds
from headrace.core.errors import ContextLengthError, RequestError
from headrace.core.fields import FailFastList, Json, RequestModel
from headrace.service.input_processor import MAX_COUNTED_TOKENS
from headrace.service.service import Service
from headrace.text.messages import ChatFields, ChatMessage

MAX_DETOKENIZED_BYTES = 12_000_000  # The limit on the text that token ids may expand to in one response.


class TokenizeBody(ChatFields):
    """The request gives either a `prompt` or the `messages` of a chat."""

    prompt: str | None = None
    messages: FailFastList[ChatMessage] = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(RequestModel):
    tokens: TokenIds


def tokenize(service: Service, body: TokenizeBody) -> Json:
    has_prompt = body.prompt is not None
    if has_prompt == bool(body.messages):
        raise RequestError("give either a prompt or messages", "prompt")
    if body.prompt is None:
        body.reject_unsupported({"add_generation_prompt": (not body.continue_final_message,), "chat_template": ()})
        tokens = service.input_processor.process_chat(body.conversation(), count_only=True).tokens
    else:
        service.input_processor.check_length(len(body.prompt), MAX_COUNTED_TOKENS)
        tokens = service.input_processor.encode(body.prompt, MAX_COUNTED_TOKENS, body.add_special_tokens)
        if len(tokens) > MAX_COUNTED_TOKENS:
            raise ContextLengthError(len(tokens), MAX_COUNTED_TOKENS)
    token_strs = map(service.tokenizer.backend.id_to_token, tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens, "token_strs": token_strs}


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    tokenizer = service.tokenizer
    tokens = service.input_processor.token_ids(body.tokens, "tokens")
    check_text_size(tokenizer.count_bytes(tokens))
    text = tokenizer.decode(tokens)
    return {"prompt": text.removeprefix(" ") if tokenizer.adds_leading_space else text}


def check_text_size(size: int) -> None:
    """Refuses to detokenize too much. One token id can stand for a hundred bytes, so the request may be small."""
    if size > MAX_DETOKENIZED_BYTES:
        raise RequestError(f"the tokens spell {size:,} bytes of text, and the most is {MAX_DETOKENIZED_BYTES:,}")


def tokenizer_info(service: Service) -> Json:
    template = service.input_processor.template
    return template.special_tokens | {
        "chat_template": template.source or None,
        "model_max_length": service.max_model_len,
    }
