"""The errors that Headrace raises on purpose, each with a cause for the user. Any other exception is a bug."""

from pydantic import ValidationError

MAX_FAULT_CHARACTERS = 400


class HeadraceError(Exception):
    """The base of every error that Headrace raises on purpose."""


class LoadError(HeadraceError):
    """The model cannot be started or packed as asked."""


class RequestError(HeadraceError, ValueError):
    """The request is invalid. No other request is affected. `param` and `code` are as in OpenAI's error object.

    `detail` ends the message with something that may quote a prompt. The caller is told it, and the log is not.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None, *, detail: str = "") -> None:
        super().__init__(f"{message}: {detail}" if detail else message)
        self.loggable_message = message
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """The prompt does not fit the context. Clients match this message's wording, and then shorten the conversation.

    `is_exact` is False if the prompt was refused before all of it was tokenised, so that its length is a lower bound.
    """

    def __init__(self, num_prompt_tokens: int, max_model_len: int, is_exact: bool = True) -> None:
        size = f"{num_prompt_tokens} tokens"
        if not is_exact:
            size = f"at least {size}"
        if num_prompt_tokens == max_model_len:
            size += " and leaves no room for a reply"
        message = f"This model's maximum context length is {max_model_len} tokens, but the prompt has {size}"
        super().__init__(message, "prompt", "context_length_exceeded")
        self.num_prompt_tokens = num_prompt_tokens
        self.max_model_len = max_model_len


class OverloadError(HeadraceError):
    """A valid request would wait too long, so none of it was started."""


class EngineError(HeadraceError):
    """A valid request failed while it ran."""


class ParseError(HeadraceError, ValueError):
    """An output is not an instance of the class that it was to be parsed as."""


class RankError(EngineError):
    """A rank has died, hung or failed, and the other ranks have been stopped."""


class WorkerDiedError(EngineError):
    """A worker process has exited, or was killed because it hung."""


class StateLostError(EngineError):
    """The block pool's contents are gone, because a pipeline stage has failed. Requests can be computed again."""


def describe_validation_error(error: ValidationError, max_faults: int = 3) -> str:
    """Lists the first faults as `field: what is wrong`. It leaves out the input, which may be large or private."""
    faults = []
    for fault in error.errors(include_input=False, include_url=False)[:max_faults]:
        location = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        if location:
            message = f"{location}: {message}"
        # A key or a union's tag in the message comes from the caller, and may have any length.
        faults.append(message[:MAX_FAULT_CHARACTERS])
    return "; ".join(faults)


def as_request_error(error: ValidationError) -> RequestError:
    """Converts pydantic's error. The top-level field of its first fault becomes `param`."""
    location = error.errors(include_input=False)[0]["loc"]
    param = str(location[0]) if location else None
    return RequestError(describe_validation_error(error), param)
