"""`create_app`, which builds the FastAPI app and registers its routes."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route, Router

from llamabind import checks, protocols
from llamabind.protocols.problems import Problem
from llamabind.server import browser_guard
from llamabind.server.api_keys import ApiKeys
from llamabind.server.metrics import Metrics
from llamabind.server.models.changes import Models
from llamabind.server.models.model_entry import ModelEntry
from llamabind.server.models.registry import Registry
from llamabind.server.routes import generating, ollama, vectors
from llamabind.server.routes.call import Handler, Service
from llamabind.server.routes.exchange import Endpoint
from llamabind.server.threads import Threads

_ROUTES: dict[str, Handler] = {
    **dict.fromkeys(protocols.ROUTES, generating.answer),
    "/v1/messages/count_tokens": generating.count_tokens,
    "/v1/embeddings": vectors.embeddings,
    "/v1/rerank": vectors.rerank,
    "/classify": vectors.classify,
    "/tokenize": vectors.tokenize,
}


def create_app(
    models: Mapping[str, Any],
    *,
    api_keys: str | Iterable[str] | None = None,
    allow_origins: str | Iterable[str] = (),
    allow_hosts: str | Iterable[str] = (),
    memory_budget: int | None = None,
    idle_timeout: float | None = None,
    max_requests: int = 256,
    max_body_bytes: int = 32 << 20,
    stall_timeout: float = 60,
    strict: bool = False,
    parse_special: bool = False,
) -> FastAPI:
    """Create an ASGI app that serves each model under its name. You can run it or mount it.

    While it runs, `await app.state.models.set(name, model)` adds or replaces a model, and
    `await app.state.models.remove(name)` removes one.

    Args:
        models: A dict of name to model. The app loads a source on first use. It never closes an
            engine, `Embedder`, `Reranker` or `Classifier` that you pass. To give options, use a dict
            of "source", "aliases", "truncate", "preload", "isolated" and the class's keywords.
        api_keys: The keys that the app accepts. By default any program may call, but web pages may not.
        allow_origins: The origins of web pages that may call, such as "https://app.example.com",
            or "*" for all. This also turns on CORS for them.
        allow_hosts: Host names by which the server may be reached, in addition to the local ones.
            Without API keys, a connection over loopback is refused under any other name.
        memory_budget: The total bytes for the models that the app loads. It swaps models to stay
            within this.
        idle_timeout: Seconds after which an unused model is unloaded.
        max_requests: The most concurrent requests for one model. Further requests get a 429,
            unless their API key has less than an equal share.
        max_body_bytes: The largest request body. A larger one gets a 413.
        stall_timeout: Seconds after which a client that neither sends nor reads loses its request.
        strict: Refuse a request that has a field which would not be applied.
        parse_special: Whether /v1/completions parses control tokens in a prompt, unless the request
            says otherwise. Editors that send their own fill-in-the-middle tokens need this.
    """
    budget = (
        None if memory_budget is None else checks.integer("memory_budget", memory_budget, 1, 2**62)
    )
    idle = None if idle_timeout is None else checks.number("idle_timeout", idle_timeout, 0.01, 1e9)
    max_requests = checks.integer("max_requests", max_requests, 1)
    metrics = Metrics()
    service = Service(
        Registry(models, budget, idle, max_requests, metrics.count_last_hits),
        metrics,
        Threads(),
        ApiKeys(api_keys),
        checks.integer("max_body_bytes", max_body_bytes, 1),
        max_requests * max(len(models), 1),
        checks.number("stall_timeout", stall_timeout, 0.01),
        checks.flag("strict", strict),
        checks.flag("parse_special", parse_special),
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.models.start()  # a mounted app has no lifespan, so its first request does this
        yield
        service.threads.close()
        await asyncio.to_thread(service.models.close)

    app = FastAPI(title="llamabind", lifespan=lifespan, openapi_url=None)
    app.router.routes += [
        Route(path, Endpoint(service, path, handler), methods=["POST"])
        for path, handler in _ROUTES.items()
    ]
    app.state.service, app.state.models = service, Models(service.models, service.threads)
    # Owners of an app often add these two paths to it, so ours answer only if no other route matches.
    app.router.default = Router([Route("/health", _health), Route("/", ollama.greet)])
    _add_status_routes(app, service)
    ollama.install(app, service)
    browser_guard.install(app, bool(service.keys), allow_origins, allow_hosts)
    return app


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _add_status_routes(app: FastAPI, service: Service) -> None:
    def describe(name: str, entry: ModelEntry, request: Request) -> dict[str, Any]:
        length = entry.max_length
        if "anthropic-version" in request.headers:
            facts: dict[str, Any] = {
                "max_input_tokens": length,
                "display_name": name,
                "created_at": "1970-01-01T00:00:00Z",
                "lifecycle": "active",
            }
            return {"id": name, "type": "model", **facts}
        described = {"id": name, "object": "model", "created": 0, "owned_by": "llamabind"}
        return described | {"max_model_len": length}

    @app.exception_handler(Problem)
    async def refuse(request: Request, problem: Problem) -> Response:
        return JSONResponse(
            problem.body_for(request.url.path, request.headers), problem.status, problem.headers
        )

    app.add_route("/healthz", _health)

    @app.get("/readyz")
    async def readyz() -> Response:
        service.models.start()
        ready = await service.models.ready()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/metrics")
    def metrics(request: Request) -> Response:
        service.keys.caller(request.headers)
        return Response(service.metrics.render(service.models), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.keys.caller(request.headers)
        data = [describe(name, entry, request) for name, entry in service.models.entries.items()]
        ids = [item["id"] for item in data] or [None]
        page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        return JSONResponse({"object": "list", "data": data, **page})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        service.keys.caller(request.headers)
        return JSONResponse(describe(name, service.models.find(name), request))
