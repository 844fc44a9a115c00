"""Reads an image or a video from a data URL, or from a host that the operator allows, but never from a local path."""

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
FETCH_SECONDS = 30  # All of one request's URLs share this time.
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


class MediaConnector:
    def __init__(self, allowed_hosts: Iterable[str] = ()) -> None:
        """An allowed host is a name or an address, which allows every port, or `host:port`."""
        self._allowed_hosts = {_host_and_port(entry) for entry in allowed_hosts}

    def read(self, url: str, deadline: float) -> bytes:
        """Returns the file's bytes. `deadline` is a value of `time.monotonic`."""
        scheme = url[:6].partition(":")[0].lower()
        if scheme == "data":
            return _decode_data_url(url)
        if scheme not in ("http", "https"):
            raise RequestError("it must be a data: URL or an http(s) one; local files are never read")
        try:
            return self._fetch(httpx.URL(url), deadline)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            raise RequestError(f"fetching it failed ({type(error).__name__})") from error

    def _fetch(self, url: httpx.URL, deadline: float) -> bytes:
        # Compression is declined, so that a small download cannot expand past MAX_FETCHED_BYTES.
        headers = {"Accept-Encoding": "identity", "User-Agent": "headrace"}
        for _ in range(1 + MAX_REDIRECTS):
            port = url.port or {"http": 80, "https": 443}.get(url.scheme)
            if not port or not self._allowed_hosts & {(url.host, None), (url.host, port)}:
                raise RequestError(f"{url.host!r} is not in this server's --allowed-media-domains; send a data: URL")
            timeout = _seconds_left(deadline)
            with httpx.stream("GET", url, headers=headers, timeout=timeout, trust_env=False) as response:
                if not response.next_request:
                    return _read_body(response, deadline)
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


def _seconds_left(deadline: float) -> float:
    """Raises RequestError once the deadline has passed."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise RequestError(f"fetching took more than {FETCH_SECONDS} seconds")
    return seconds


def _read_body(response: httpx.Response, deadline: float) -> bytes:
    if not response.is_success:
        raise RequestError(f"its host answered {response.status_code}")
    content_length = int(response.headers.get("content-length", 0))
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        _seconds_left(deadline)
        if max(content_length, len(body)) > MAX_FETCHED_BYTES:
            raise RequestError(f"it is larger than {format_size(MAX_FETCHED_BYTES)}")
    return bytes(body)


def _decode_data_url(url: str) -> bytes:
    """Accepts what clients really send: wrapped lines, the URL-safe alphabet, percent escapes and no padding."""
    header, _, text = url.partition(",")
    if not header.lower().rstrip().endswith(";base64"):
        raise RequestError("a data: URL must be in base64")
    try:
        if "%" in text:
            text = unquote(text)
        digits = text.encode("ascii").translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n=")
        padding = b"=" * (-len(digits) % 4)
        return base64.b64decode(digits + padding, validate=True)
    except (binascii.Error, UnicodeError) as error:
        raise RequestError("its data is not valid base64") from error
