"""Reports the failures of the Hugging Face hub's client."""

import contextlib
from collections.abc import Iterator

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from headrace.core.errors import LoadError


@contextlib.contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turns whatever the hub's client raises about the model `name` into a LoadError."""
    hint = "" if "/" in name else " (whose names have the form owner/repo)"
    try:
        yield
    except LoadError:
        raise
    except GatedRepoError as error:
        raise LoadError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise LoadError(f"{name} is neither a folder nor a model on the Hugging Face hub{hint}") from error
    except RevisionNotFoundError as error:
        raise LoadError(f"{name} has no branch, tag or commit of the name that --revision gives") from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise LoadError(f"{name} is not a folder, and fetching it from the hub{hint} failed: {error}") from error
