"""Adds the request bodies to the OpenAPI document.

The routes read their own bodies, within limits and off the event loop, so FastAPI does not know their types.
"""

from collections.abc import Mapping
from functools import cache
from typing import Literal

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from headrace.core.fields import Json

_JSON_OBJECT: Json = {"application/json": {"schema": {"type": "object"}}}
_MODE: Literal["validation"] = "validation"


def describe_bodies(app: FastAPI, body_types: Mapping[str, type[BaseModel]], has_key: bool) -> None:
    """Replaces `app.openapi` with a function that also describes the body of each path in `body_types`."""
    default_openapi = app.openapi

    @cache
    def openapi() -> Json:
        document = default_openapi()
        models = [(body_type, _MODE) for body_type in dict.fromkeys(body_types.values())]
        references, schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas["$defs"])
        if has_key:
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}]
        for path, body_type in body_types.items():
            request_content = {"application/json": {"schema": references[body_type, _MODE]}}
            response_content = dict(_JSON_OBJECT)
            if "stream" in body_type.model_fields:
                response_content["text/event-stream"] = {}
            operation = document["paths"][path]["post"]
            operation["requestBody"] = {"required": True, "content": request_content}
            operation["responses"] = {
                "200": {"description": "The result", "content": response_content},
                "4XX": {"description": "An error, with its cause", "content": _JSON_OBJECT},
            }
        return document

    app.openapi = openapi  # type: ignore[method-assign]
