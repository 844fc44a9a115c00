"""Serves the page at `/`, whose files are in `static/`. They are sent as they are, and there is no build step."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from headrace.api.paths import PAGE_FILES_PATH

FOLDER = Path(__file__).parent / "static"

# The browser then loads nothing from elsewhere, and runs no inline script. With Trusted Types, it also refuses to read
# any string as HTML but the output of the one policy in static/markdown.js.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types markdown"
)
HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # The browser checks each file's ETag, so an upgrade never leaves it a stale one.
}


class _PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(HEADERS)
        return response


def add_page(app: FastAPI) -> None:
    files = _PageFiles(directory=FOLDER)
    app.mount(PAGE_FILES_PATH, files)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)
