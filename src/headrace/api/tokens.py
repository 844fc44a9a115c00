"""The tokenizer's routes, as vLLM has them."""

from headrace.api.openai.bodies import TokenIds
from headrace.core.errors import RequestError
from headrace.core.fields import Fields, Items, Json
from headrace.service.prompts import MAX_COUNTED_TOKENS
from headrace.service.service import Service
from headrace.text.messages import ChatFields, ChatMessage


class TokenizeBody(ChatFields):
    """A `prompt`, or the `messages` of a chat."""

    prompt: str | None = None
    messages: Items[ChatMessage] = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    tokens: TokenIds


def tokenize(service: Service, body: TokenizeBody) -> Json:
    if (body.prompt is None) == (not body.messages):
        raise RequestError("give either a prompt or messages", "prompt")
    if body.prompt is None:
        body.refuse({"add_generation_prompt": (not body.continue_final_message,), "chat_template": ()})
        tokens = service.prompts.chat(body.conversation(), only_counted=True).tokens.tolist()
    else:
        tokens = service.prompts.encode(body.prompt, body.add_special_tokens, MAX_COUNTED_TOKENS)
    pieces = [*map(service.tokenizer.backend.id_to_token, tokens)] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens, "token_strs": pieces}


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    if len(body.tokens) > MAX_COUNTED_TOKENS:
        raise RequestError(f"tokens may hold at most {MAX_COUNTED_TOKENS:,}", "tokens")
    tokens = service.prompts.token_ids(body.tokens, "tokens").tolist()
    return {"prompt": service.tokenizer.backend.decode(tokens, skip_special_tokens=False)}


def tokenizer_info(service: Service) -> Json:
    template = service.prompts.template
    return template.special_tokens | {
        "chat_template": template.source or None,
        "model_max_length": service.max_model_len,
    }
