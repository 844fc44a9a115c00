"""Decides which web pages may call the server (CORS).

A browser sends a page's `text/plain` POST to any address without asking first. Leaving out the CORS headers would only
hide the reply from the page, so a request from any other origin is refused before it runs.
"""

import ipaddress
import json
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.access_log import ID_HEADERS
from headrace.api.errors import error_response
from headrace.core.errors import LoadError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def parse_allowed_origins(values: Iterable[str]) -> frozenset[str]:
    """Each value of --allowed-origins is an origin, `*`, or as in vLLM a JSON list of those."""
    origins: list[object] = []
    for value in values:
        try:
            origins += json.loads(value) if value.lstrip().startswith("[") else [value]
        except ValueError as error:
            raise LoadError(f"--allowed-origins {value!r} is not a valid JSON list") from error
    return frozenset(_normalize_origin(str(origin)) for origin in origins)


class OriginMiddleware:
    """Answers preflights and adds the CORS headers for an allowed origin. Any other origin gets a 403."""

    def __init__(self, app: ASGIApp, allowed_origins: frozenset[str], has_key: bool) -> None:
        self._allowed_origins = allowed_origins
        self._has_key = has_key
        self._app = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", *ID_HEADERS],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_allowed(Headers(scope=scope)):
            refusal = HTTPException(403, "this page's origin is neither local nor in the server's --allowed-origins")
            await error_response(scope, refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_allowed(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or "*" in self._allowed_origins or origin.lower() in self._allowed_origins:
            return True
        try:
            url = urlsplit(origin)
        except ValueError:
            return False
        host = url.hostname or ""
        # A reverse proxy may replace `Host`. Browsers send Sec-Fetch-Site over HTTPS, and no page can forge it.
        is_own_page = url.netloc == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            # Any site can point its own name at this server (DNS rebinding), but it does not have the key.
            return host == "localhost" or host.endswith(".localhost") or (is_own_page and self._has_key)
        return address.is_loopback or is_own_page


def _normalize_origin(origin: str) -> str:
    """Returns an origin as a browser sends it: in lower case, and without a default port or a final slash."""
    origin = origin.strip().lower()
    if origin in ("*", "null"):
        return origin
    scheme, separator, host = origin.partition("://")
    host = host.removesuffix("/").removesuffix(_DEFAULT_PORTS.get(scheme, ""))
    if not scheme or not separator or any(character in host for character in "/*, "):
        raise LoadError(f"--allowed-origins takes an origin such as https://chat.example.com or `*`, not {origin!r}")
    return f"{scheme}://{host}"
