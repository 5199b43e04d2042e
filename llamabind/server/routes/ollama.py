"""Ollama's routes. `protocols.ollama` reads their requests and writes their answers."""

import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

import llamabind as lb
from llamabind import protocols
from llamabind.backend.weights import Kind
from llamabind.files.source import locate
from llamabind.protocols.answers import dumps
from llamabind.protocols.engine_call import Json
from llamabind.protocols.fields import Fields
from llamabind.protocols.ollama import ollama_input, ollama_models, ollama_output, ollama_tables
from llamabind.protocols.openai import embedding_input
from llamabind.protocols.problems import Problem
from llamabind.server.models import loading
from llamabind.server.models.model_entry import ModelEntry
from llamabind.server.routes import generating, vectors
from llamabind.server.routes.call import GENERATORS, Answer, Call, Service
from llamabind.server.routes.exchange import Endpoint

API_VERSION = "0.12.11"  # clients enable features by version, so this is one of Ollama's


def install(app: FastAPI, service: Service) -> None:
    handlers = {"chat": _answer, "generate": _answer, "embed": _embed, "embeddings": _embed}
    for name, handler in (handlers | {"show": _show}).items():
        endpoint = Endpoint(service, f"/api/{name}", handler)
        app.router.routes.append(Route(endpoint.route, endpoint, methods=["POST"]))

    async def status(request: Request) -> Response:
        service.keys.caller(request.headers)
        if (route := request.url.path.rpartition("/")[2]) == "version":
            return JSONResponse({"version": API_VERSION, "llamabind": lb.__version__})
        entries, left = service.models.entries.items(), service.models.seconds_until_unloaded
        if route == "tags":
            return JSONResponse({"models": [_listed(name, entry) for name, entry in entries]})
        loaded = [_listed(name, e) | ollama_models.expiry(left(e)) for name, e in entries if e.open]
        return JSONResponse({"models": loaded})

    async def refuse(request: Request) -> Response:
        service.keys.caller(request.headers)
        raise Problem(403, "Only the operator can change this server's models. See /api/tags.")

    for name in ("tags", "ps", "version"):
        app.add_route(f"/api/{name}", status)
    for name in ("pull", "push", "create", "copy", "delete", "blobs/{digest}"):
        app.add_route(f"/api/{name}", refuse, ["POST", "DELETE", "HEAD"])


async def greet(request: Request) -> Response:
    return PlainTextResponse("Ollama is running")  # clients check this text


async def _answer(call: Call) -> Answer:
    if not ollama_input.only_loads(call.body):
        return await generating.answer(call)
    engine_call = await call.convert(lambda: protocols.read(call.route, call.body))
    call.unapplied.add([*engine_call.not_applied, *filter(call.body.get, ["system", "context"])])
    # A request to unload the model is not applied, but it must not load it.
    if loads := not re.fullmatch(r"0(\.0)?[a-z]*", str(call.body.get("keep_alive"))):
        await call.model(object)
    answer = ollama_output.line(call.route == "/api/chat", call.name)
    answer |= {"done": True, "done_reason": "load" if loads else "stop"}

    async def lines() -> AsyncIterator[str]:
        yield f"{dumps(answer)}\n"

    return lines() if engine_call.stream else answer


async def _embed(call: Call) -> Answer:
    began, is_older = time.monotonic_ns(), call.route == "/api/embeddings"
    fields = await call.fields(ollama_tables.EMBEDDINGS if is_older else ollama_tables.EMBED)
    key = "prompt" if is_older else "input"
    given = fields.take(key, str if is_older else str | list)
    texts = embedding_input.texts(fields, key, given) if given else []
    options = fields.pass_through("truncate", "normalize", "input_type", "prompt_name")
    options |= {"dimensions": fields.take("dimensions", int) or None}
    if not is_older:
        options.setdefault("normalize", True)
    elif ollama_models.has_raw_vectors((await call.model(lb.Embedder)).model.metadata):
        options.setdefault("normalize", False)
    rows, count = await vectors.embed(call, Fields(options), texts)
    if is_older:
        return {"embedding": rows[0].tolist() if rows else []}
    answer = {"model": call.name, "embeddings": [row.tolist for row in rows]}
    usage = {"prompt_eval_count": count, "total_duration": time.monotonic_ns() - began}
    return await call.encode(20 * sum(map(len, rows)), answer | usage)


def _listed(name: str, entry: ModelEntry) -> Json:
    """Describe a model from what is in memory, since a listing must not wait for a download."""
    metadata = {}
    with suppress(AttributeError, lb.ClosedError):  # it is unloaded, or in another process
        metadata = entry.model.model.metadata
    listed = ollama_models.listed(name, entry.size or 0, metadata)
    return listed | {"context_length": entry.max_length}


async def _show(call: Call) -> Answer:
    await call.fields(ollama_tables.SHOW)
    return await call.compute(lambda: _describe(call.entry))


def _describe(entry: ModelEntry) -> Json:
    """Describe a model from its header without loading it, since clients ask about every model at startup."""
    served, spec = entry.model, entry.spec or {}
    if not spec and isinstance(served, GENERATORS):
        spec["source"], spec["projector"] = served._open.call("files")  # noqa: SLF001
    elif not spec:
        spec["source"] = served.model.path
    kind = loading.kind(spec)  # which first checks any sha256
    info = lb.inspect(spec["source"], revision=spec.get("revision"))
    shown = ollama_models.shown(info, entry.max_length)
    if isinstance(served, lb.Embedder) or kind is not Kind.GENERATOR:
        embeds = isinstance(served, lb.Embedder) or kind is Kind.EMBEDDER
        return shown | {"capabilities": ["embedding"] if embeds else []}
    template = spec.get("chat_template") or info.chat_template or ""
    thinks = bool(re.search("<think>|enable_thinking|reasoning_effort", template))
    if isinstance(served, GENERATORS):
        with suppress(lb.ClosedError):  # it was unloaded meanwhile
            template, thinks = served.template.source, served.template.can_think
    projector = spec.get("projector", "auto")
    if projector == "auto":
        projector = locate(spec["source"], spec.get("revision")).projector(False)
    sees = projector and lb.inspect(projector).metadata.get("clip.has_vision_encoder")
    can = {"completion": True, "tools": template, "thinking": thinks, "vision": sees}
    return shown | {"template": template, "capabilities": [name for name in can if can[name]]}
