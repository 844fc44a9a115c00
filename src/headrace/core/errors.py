"""The errors that name a cause for the user. Anything else is a bug."""

from pydantic import ValidationError


class HeadraceError(Exception):
    """The base of every error that Headrace raises on purpose."""


class LoadError(HeadraceError):
    """The model cannot be started or packed as asked."""


class RequestError(HeadraceError, ValueError):
    """The request cannot be served as it stands; nothing else is affected."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """Clients know this by its words, and then shorten the conversation."""

    def __init__(self, tokens: int, most: int, is_exact: bool = True) -> None:
        size = f"{'at least ' * (not is_exact)}{tokens} tokens{' and leaves no room for a reply' * (tokens == most)}"
        message = f"This model's maximum context length is {most} tokens, but the prompt has {size}"
        super().__init__(message, "prompt", "context_length_exceeded")
        self.tokens, self.most = tokens, most


class OverloadError(HeadraceError):
    """A well-formed request would wait too long, so none of it was started."""


class EngineError(HeadraceError):
    """A well-formed request failed while it ran."""


class RankError(EngineError):
    """A rank has died, hung or failed, and the others have been stopped."""


def describe_validation_error(error: ValidationError, most: int = 3) -> str:
    """The first few faults as `field: what is wrong`, without the input, which may be large or private."""
    faults = []
    for fault in error.errors(include_input=False, include_url=False)[:most]:
        place = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {message}" if place else message)
        faults[-1] = faults[-1][:400]  # a name or a tag may be the caller's own
    return "; ".join(faults)


def as_request_error(error: ValidationError) -> RequestError:
    place = error.errors(include_input=False)[0]["loc"]
    return RequestError(describe_validation_error(error), str(place[0]) if place else None)
