"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace.api import tokens
from headrace.api.admission import AdmissionControl
from headrace.api.anthropic.bodies import MessagesBody
from headrace.api.anthropic.messages import MessagesHandler, count_tokens
from headrace.api.errors import UnknownModelError, error_response
from headrace.api.http import json_response, large_json_response, parse_body, read_body
from headrace.api.openai.chat import ChatHandler
from headrace.api.openai.completions import CompletionHandler
from headrace.api.openapi import describe_bodies
from headrace.api.origins import OriginMiddleware
from headrace.api.responses.handler import ResponsesHandler
from headrace.core.errors import HeadraceError
from headrace.core.fields import Json
from headrace.service.service import Service

Handler = Callable[[Service, Request], Awaitable[Response]]


def create_app(service: Service, gate: AdmissionControl, allowed_origins: frozenset[str] = frozenset()) -> FastAPI:
    app = FastAPI(title="Headrace", version=metadata.version("headrace"), redoc_url=None)
    bodies: dict[str, type[BaseModel]] = {}

    def post(path: str, summary: str, body: type[BaseModel], handle: Handler) -> None:
        async def endpoint(request: Request) -> Response:
            return await handle(service, request)

        bodies[path] = body
        app.post(path, summary=summary)(endpoint)

    def answer(path: str, summary: str, body: type[BaseModel], work: Callable[[Service, Any], Json]) -> None:
        async def handle(service: Service, request: Request) -> Response:
            raw = await read_body(request)
            return await asyncio.to_thread(lambda: large_json_response(work(service, parse_body(body, raw))))

        post(path, summary, body, handle)

    post("/v1/chat/completions", "The next turn, in OpenAI's chat dialect", ChatHandler.body_type, ChatHandler.handle)
    post("/v1/completions", "Continuations of raw prompts", CompletionHandler.body_type, CompletionHandler.handle)
    post(
        "/v1/responses",
        "The next turn, in OpenAI's Responses dialect",
        ResponsesHandler.body_type,
        ResponsesHandler.handle,
    )
    post("/v1/messages", "The next turn, in Anthropic's dialect", MessagesHandler.body_type, MessagesHandler.handle)
    answer("/v1/messages/count_tokens", "The tokens that such a request has", MessagesBody, count_tokens)
    answer("/tokenize", "A text's or a chat's tokens", tokens.TokenizeBody, tokens.tokenize)
    answer("/detokenize", "The text of tokens", tokens.DetokenizeBody, tokens.detokenize)
    _add_readings(app, service, gate)
    describe_bodies(app, bodies, gate.has_key)

    async def report(request: Request, error: Exception) -> Response:
        return error_response(request.scope["path"], error)

    for kind in (HeadraceError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, report)
    app.add_middleware(gate.around)
    # This is the outer one: a preflight carries no key, and a page must be able to read the gate's refusals.
    app.add_middleware(OriginMiddleware, allowed_origins, gate.has_key)
    return app


def _add_readings(app: FastAPI, service: Service, gate: AdmissionControl) -> None:
    created = int(time.time())
    model = {"id": service.name, "object": "model", "created": created, "owned_by": "headrace"}
    model |= {"max_model_len": service.max_model_len, "vocab_size": service.input_processor.vocab_size}
    model |= {"type": "model", "display_name": service.name, "max_input_tokens": service.max_model_len}  # Anthropic's
    model |= {"created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model], "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            raise UnknownModelError(service.name)
        return json_response(model)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(service))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        """200 while it is `ready` or `busy`; 503 when it is `stuck`, `starting`, `draining` or `stopped`."""
        status = "draining" if gate.is_draining else service.status
        return json_response({"status": status}, 200 if status in ("ready", "busy") else 503)

    @app.get("/workers")
    async def workers() -> Response:
        """The processes that run the model, with their roles, states and loads."""
        return JSONResponse(service.workers())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
