"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace.api.http import json_response
from headrace.api.openai.chat import Chat
from headrace.api.openai.completions import Completion
from headrace.api.openai.errors import status_and_body
from headrace.core.errors import HeadraceError
from headrace.service.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    model = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "headrace"}
    model |= {"max_model_len": service.max_model_len, "vocab_size": service.prompts.vocab_size}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await Chat.handle(service, request)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await Completion.handle(service, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            raise HTTPException(404, f"this server has no such model; it serves {service.name}")
        return json_response(model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"}) if service.alive else json_response({"status": "stopped"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def report(request: Request, error: Exception) -> Response:
        status, body = status_and_body(error)
        return json_response(body, status)

    for kind in (HeadraceError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, report)
    return app
