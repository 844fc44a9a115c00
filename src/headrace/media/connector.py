"""Where a picture's bytes may come from: a data URL, or a host that the operator allows. Never a local path."""

import base64
import binascii
import time
from collections.abc import Iterable
from urllib.parse import unquote

import httpx

from headrace.core.errors import LoadError, RequestError
from headrace.core.sizes import format_size

MAX_FETCHED_BYTES = 64_000_000
MAX_REDIRECTS = 5
FETCH_SECONDS = 30  # for all of one request's URLs
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaConnector:
    def __init__(self, allowed_hosts: Iterable[str] = ()) -> None:
        """Each is a host's name or address, for any port, or `host:port`."""
        self._allowed = {_host_and_port(entry) for entry in allowed_hosts}

    def read(self, url: str, deadline: float) -> bytes:
        scheme = url[:6].partition(":")[0].lower()
        if scheme == "data":
            return _decode(url)
        if scheme not in ("http", "https"):
            raise RequestError("it must be a data: URL or an http(s) one; local files are never read")
        try:
            return self._fetch(httpx.URL(url), deadline)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            raise RequestError(f"fetching it failed ({type(error).__name__})") from error

    def _fetch(self, url: httpx.URL, deadline: float) -> bytes:
        # Without compression, the limit on what arrives is also one on what it becomes.
        headers = {"Accept-Encoding": "identity", "User-Agent": "headrace"}
        for _ in range(1 + MAX_REDIRECTS):
            port = url.port or {"http": 80, "https": 443}.get(url.scheme)
            if not port or not self._allowed & {(url.host, None), (url.host, port)}:
                raise RequestError(f"{url.host!r} is not in this server's --allowed-media-domains; send a data: URL")
            with httpx.stream("GET", url, headers=headers, timeout=_left(deadline), trust_env=False) as response:
                if not response.next_request:
                    return _body(response, deadline)
                url = response.next_request.url
        raise RequestError(f"it is redirected more than {MAX_REDIRECTS} times")


def _host_and_port(entry: str) -> tuple[str, int | None]:
    try:
        url = httpx.URL(f"any://{entry.strip()}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or url.path.strip("/") or "*" in entry:
        raise LoadError(f"--allowed-media-domains takes a host such as example.com or example.com:8443, not {entry!r}")
    return url.host, url.port


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise RequestError(f"fetching took more than {FETCH_SECONDS} seconds")
    return seconds


def _body(response: httpx.Response, deadline: float) -> bytes:
    if not response.is_success:
        raise RequestError(f"its host answered {response.status_code}")
    body, announced = bytearray(), int(response.headers.get("content-length", 0))
    for piece in response.iter_raw():
        body += piece
        _left(deadline)
        if max(announced, len(body)) > MAX_FETCHED_BYTES:
            raise RequestError(f"it is larger than {format_size(MAX_FETCHED_BYTES)}")
    return bytes(body)


def _decode(url: str) -> bytes:
    """Takes what people really send: wrapped lines, the URL-safe alphabet, percent escapes and no padding."""
    header, _, text = url.partition(",")
    if not header.lower().rstrip().endswith(";base64"):
        raise RequestError("a data: URL must be in base64")
    try:
        digits = (unquote(text) if "%" in text else text).encode("ascii").translate(_URL_SAFE, b" \t\r\n=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except (binascii.Error, UnicodeError) as error:
        raise RequestError("its data is not valid base64") from error
