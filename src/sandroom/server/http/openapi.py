"""The OpenAPI document, from the operation table."""

import inspect
import json
import re
from importlib.metadata import version
from typing import Any

import msgspec

from sandroom.api.operations import table
from sandroom.server.http.events import NDJSON
from sandroom.server.http.replies import BYTES
from sandroom.server.http.rest import (
    TRANSFER_FIELDS,
    Kind,
    streams_file,
    streams_output,
    success_status,
    takes_json,
)
from sandroom.server.middleware.paging import Paging

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_EVENTS = "A line for each CellEvent as it happens, and last one with `result` or `error`."
_RAW = {BYTES: {"schema": {"type": "string", "format": "binary"}}}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_OWN_SCHEMAS = {
    "Bytes": {
        "description": "UTF-8 text, or any data in base64.",
        "anyOf": [_TEXT, _object(base64=_TEXT)],
    },
    "Error": _object(error=_object(code=_TEXT, message=_TEXT, hint=_TEXT)),
}
_OPEN_ROUTES = {
    "/health": "200 while the server takes new work, and 503 while it drains or its disk is full.",
    "/api": "The catalog: status, the walls that work here, limits and links.",
}


def _as_on_the_wire(node: Schema) -> Schema:
    """Corrects one node of msgspec's schema where `api.wire` encodes a value differently."""
    if node.get("contentEncoding") == "base64":
        return _ref("Bytes")
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = pattern.replace(r"\Z", "$")
    if "stdout_bytes" in (fields := node.get("properties", {})):
        fields |= {"stdout": _TEXT, "stderr": _TEXT}
        for name in ("stdout_bytes", "stderr_bytes"):
            fields[name] = _ref("Bytes") | {"description": "Only where the text loses some."}
    if "value_omitted" in fields:
        tags = 'Whether `value` has {"$sandroom": [kind, content]} where JSON has no form.'
        fields["is_tagged"] = {"type": "boolean", "default": False, "description": tags}
    return node


def _request(kind: Kind, own: Schema, schemas: dict[str, Schema]) -> Schema:
    """Describes an operation's parameters and body, from the schema of its struct."""
    fields, required = dict(own["properties"]), set(own.get("required", ())) - {"spec"}
    if fields.pop("spec", None):
        fields = {**schemas["RoomSpec"]["properties"], **fields}
    fields.pop("functions", None)  # they need RPC
    if kind.is_paged:
        fields.pop("first", None)
        fields |= schemas["Paging"]["properties"]
    if streams_file(kind):
        fields = {name: schema for name, schema in fields.items() if name not in TRANSFER_FIELDS}
    if kind.has_large_reply:
        fields["length"] = {"type": "integer", "minimum": 0, "description": "By default, all."}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": fields.pop(name)}
        for name in re.findall(r"{(\w+)}", kind.route)
    ]
    if kind.route.startswith("POST"):
        key = _TEXT | {"minLength": 1, "maxLength": 255}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": key})
    if takes_json(kind):
        body = _object(**fields) | {"required": sorted(required & fields.keys())}
        content = _json(body | {"additionalProperties": False})
        return {
            "parameters": parameters,
            "requestBody": {"required": bool(body["required"]), "content": content},
        }
    for name, schema in fields.items():
        if name != "data":
            choices = [c for c in schema.get("anyOf", [schema]) if c.get("type") != "null"]
            described = {
                "required": name in required,
                "schema": choices[0] if len(choices) == 1 else {"anyOf": choices},
            }
            parameters.append({"name": name, "in": "query", **described})
    if kind.has_raw_body:
        return {"parameters": parameters, "requestBody": {"content": _RAW}}
    return {"parameters": parameters}


def _success(kind: Kind, result: Schema) -> Schema:
    if success_status(kind) == 204:
        return {"description": "Done."}
    if kind.is_paged:
        result = _object(items=result, next={"type": ["string", "null"]})
    content = _RAW if kind.has_large_reply else _json(result)
    if streams_output(kind):
        content = content | {NDJSON: {"schema": _TEXT | {"description": _EVENTS}}}
    return {"description": "The result.", "content": content}


def document() -> Schema:
    kinds = table.operations()
    types = [*kinds, *map(table.result_type, kinds), Paging]
    found = msgspec.json.schema_components(
        types, schema_hook=lambda _: _TEXT, ref_template="#/components/schemas/{name}"
    )
    refs, schemas = json.loads(msgspec.json.encode(found), object_hook=_as_on_the_wire)
    failure = {"description": "An error, with a stable code.", "content": _json(_ref("Error"))}
    paths: dict[str, Schema] = {}
    for path, text in _OPEN_ROUTES.items():
        success = {"description": text, "content": _json({"type": "object"})}
        get = {
            "operationId": "get" + path.replace("/", "_"),
            "summary": text,
            "security": [],
            "responses": {"200": success, "default": failure},
        }
        paths[path] = {"get": get}
    for kind, result in zip(kinds, refs[len(kinds) :], strict=False):
        method, path = kind.route.split()
        summary, _, more = (inspect.getdoc(kind) or "").partition("\n\n")
        paths.setdefault(path, {})[method.lower()] = {
            "operationId": table.name_of(kind),
            "summary": summary,
            "description": f"{more} It needs the `{kind.scope}` scope.".strip(),
            "tags": [kind.scope],
            **_request(kind, schemas.pop(kind.__name__), schemas),
            "responses": {str(success_status(kind)): _success(kind, result), "default": failure},
        }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Sandroom",
            "version": version("sandroom"),
            "description": "Each operationId is also a JSON-RPC 2.0 method on the WebSocket /rpc.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas | _OWN_SCHEMAS,
        },
    }
