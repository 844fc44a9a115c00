"""The OpenAPI description. Routes read their own bodies, within limits and off the event loop, so FastAPI cannot."""

from collections.abc import Mapping
from functools import cache

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from headrace.core.fields import Json

_OBJECT: Json = {"application/json": {"schema": {"type": "object"}}}


def describe_bodies(app: FastAPI, bodies: Mapping[str, type[BaseModel]], has_key: bool) -> None:
    plain = app.openapi

    @cache
    def openapi() -> Json:
        document = plain()
        kinds = [(body, "validation") for body in dict.fromkeys(bodies.values())]
        references, schemas = models_json_schema(kinds, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas["$defs"])
        if has_key:
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}]
        for path, body in bodies.items():
            operation = document["paths"][path]["post"]
            answers: Json = _OBJECT | ({"text/event-stream": {}} if "stream" in body.model_fields else {})
            content = {"application/json": {"schema": references[body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
            operation["responses"] = {
                "200": {
                    "description": "The answer",
                    "content": answers,
                },
                "4XX": {"description": "A refusal, with its cause", "content": _OBJECT},
            }
        return document

    app.openapi = openapi  # type: ignore[method-assign]
