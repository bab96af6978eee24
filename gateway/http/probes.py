"""The routes that tell of this very process, and not of the cluster."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...protocol.errors import Unavailable
from ..monitor import Monitor
from .errors import ErrorCode, Refusal, json_response


def routes(monitor: Monitor) -> list[Route]:
    return [
        Route("/health", partial(_probe, monitor.check_health, "alive")),
        Route("/ready", partial(_probe, monitor.check_readiness, "ready")),
    ]


async def _probe(check: Callable[[], Awaitable[None]], status: str, _: Request) -> Response:
    try:
        await check()
    except Unavailable as error:
        raise Refusal(ErrorCode.UNAVAILABLE, str(error)) from None
    return json_response({"status": status})
