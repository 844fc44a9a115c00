"""Builds the FastAPI app, with all of its routes and middleware."""

import asyncio
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace.api import tokens
from headrace.api.access_log import AccessLog
from headrace.api.admission import AdmissionControl
from headrace.api.anthropic.bodies import MessagesBody
from headrace.api.anthropic.messages import MessagesHandler, count_tokens
from headrace.api.errors import UnknownModelError, error_response
from headrace.api.handler import GenerationHandler
from headrace.api.http import json_response, large_json_response, parse_body, read_body
from headrace.api.openai.chat import ChatHandler
from headrace.api.openai.completions import CompletionHandler
from headrace.api.openapi import describe_bodies
from headrace.api.origins import OriginMiddleware
from headrace.api.page import add_page
from headrace.api.responses.handler import ResponsesHandler
from headrace.api.status import StatusReporter
from headrace.core.errors import HeadraceError
from headrace.core.fields import Json
from headrace.service.service import Service


def create_app(service: Service, admission: AdmissionControl, allowed_origins: frozenset[str] = frozenset()) -> FastAPI:
    app = FastAPI(title="Headrace", version=metadata.version("headrace"), redoc_url=None)
    body_types = _add_post_routes(app, service)
    access_log = AccessLog(service.metrics.registry)
    _add_get_routes(app, service, admission, StatusReporter(service, admission, access_log))
    add_page(app)
    describe_bodies(app, body_types, admission.has_key)

    async def handle_error(request: Request, error: Exception) -> Response:
        return error_response(request.scope, error)

    for error_type in (HeadraceError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_type, handle_error)
    app.add_middleware(admission.middleware)
    # What is added later runs earlier. CORS comes before admission, because a preflight carries no API
    # key, and a page must be able to read a 401.
    app.add_middleware(OriginMiddleware, allowed_origins, admission.has_key)
    app.add_middleware(access_log.middleware)
    return app


def _add_post_routes(app: FastAPI, service: Service) -> dict[str, type[BaseModel]]:
    """Adds the routes that take a JSON body, and returns the type of each one's body."""
    body_types: dict[str, type[BaseModel]] = {}

    def add_generation_route(path: str, summary: str, handler: type[GenerationHandler[Any]]) -> None:
        async def endpoint(request: Request) -> Response:
            return await handler.handle(service, request)

        body_types[path] = handler.body_type
        app.post(path, summary=summary)(endpoint)

    def add_tokenizer_route(
        path: str, summary: str, body_type: type[BaseModel], compute: Callable[[Service, Any], Json]
    ) -> None:
        def respond(raw_body: bytearray) -> Response:
            return large_json_response(compute(service, parse_body(body_type, raw_body)))

        async def endpoint(request: Request) -> Response:
            return await asyncio.to_thread(respond, await read_body(request))

        body_types[path] = body_type
        app.post(path, summary=summary)(endpoint)

    add_generation_route("/v1/chat/completions", "OpenAI's Chat Completions API", ChatHandler)
    add_generation_route("/v1/completions", "OpenAI's Completions API", CompletionHandler)
    add_generation_route("/v1/responses", "OpenAI's Responses API", ResponsesHandler)
    add_generation_route("/v1/messages", "Anthropic's Messages API", MessagesHandler)
    add_tokenizer_route("/v1/messages/count_tokens", "Count a Messages request's tokens", MessagesBody, count_tokens)
    add_tokenizer_route("/tokenize", "Tokenise a text or a chat", tokens.TokenizeBody, tokens.tokenize)
    add_tokenizer_route("/detokenize", "Convert token ids to text", tokens.DetokenizeBody, tokens.detokenize)
    return body_types


def _add_get_routes(app: FastAPI, service: Service, admission: AdmissionControl, reporter: StatusReporter) -> None:
    model_cards = {name: _model_card(service, name) for name in service.names}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(model_cards.values()), "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name not in model_cards:
            raise UnknownModelError(", ".join(service.names))
        return json_response(model_cards[name])

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(service))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        """Answers 200 for `ready` or `busy`, and 503 for `stuck`, `starting`, `draining` or `stopped`."""
        status = admission.status
        return json_response({"status": status}, 200 if status in ("ready", "busy") else 503)

    @app.get("/status")
    async def live_status() -> Response:
        """Says what the server is doing: each request's progress, the queue, memory by use, and the caches' hits."""
        return JSONResponse(reporter.report(), headers={"Cache-Control": "no-store"})

    @app.get("/workers")
    async def workers() -> Response:
        """Lists the processes that run the model, with their roles, states and loads."""
        return JSONResponse(service.workers())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _model_card(service: Service, name: str) -> Json:
    """Returns the model's entry in /v1/models. Both OpenAI's and Anthropic's clients read that route."""
    created = int(time.time())
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "headrace",
        "max_model_len": service.max_model_len,
        "vocab_size": service.input_processor.vocab_size,
        # The remaining fields are Anthropic's.
        "type": "model",
        "display_name": name,
        "max_input_tokens": service.max_model_len,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
    }
