"""Puts the routes together."""

from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from quorumlog.gateway.monitoring.monitor import Monitor
from quorumlog.protocol.errors import QuorumlogError

from . import appends, dashboard, groups, probes, reads, sources, topics
from .errors import ErrorCode, HttpRefusal, error_response, json_response
from .events import failure_response
from .openapi import document
from .operation import HttpService, Operation

OPERATIONS = [*topics.OPERATIONS, *appends.OPERATIONS, *reads.OPERATIONS, *groups.OPERATIONS, *sources.OPERATIONS]


def make_app(service: HttpService, monitor: Monitor) -> Starlette:
    """It expects a `Gate` in front."""
    by_path: dict[str, dict[str, Operation]] = {}
    for operation in OPERATIONS:
        by_path.setdefault(operation.path, {})[operation.method] = operation
    routes = [Route(path, partial(_answer, service, it), methods=list(it)) for path, it in by_path.items()]
    app = Starlette(
        routes=[*routes, Route("/openapi.json", _openapi), *probes.routes(monitor), *dashboard.routes()],
        exception_handlers={HTTPException: _no_route, QuorumlogError: _failed, Exception: _failed},
    )
    app.router.redirect_slashes = False
    return app


async def _answer(service: HttpService, by_method: dict[str, Operation], request: Request) -> Response:
    return await by_method["GET" if request.method == "HEAD" else request.method].answer(service, request)


async def _openapi(_: Request) -> Response:
    return json_response(document(OPERATIONS))


async def _failed(request: Request, error: Exception) -> Response:
    return failure_response(request, error)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:300]
    if allowed := (error.headers or {}).get("Allow"):
        response = error_response(HttpRefusal(ErrorCode.METHOD_NOT_ALLOWED, f"{path} takes only {allowed}"))
        response.headers["allow"] = allowed
        return response
    return error_response(HttpRefusal(ErrorCode.NOT_FOUND, f"there is no route {path}: /openapi.json lists the routes"))
