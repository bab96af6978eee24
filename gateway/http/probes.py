"""The routes that report on this process and not on the cluster: /health, /ready and /metrics."""

from collections.abc import Awaitable, Callable
from functools import partial

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from quorumlog.gateway.monitoring.monitor import Monitor
from quorumlog.protocol.errors import Unavailable

from .errors import ErrorCode, HttpRefusal, json_response
from .exposition import CONTENT_TYPE, render


def routes(monitor: Monitor) -> list[Route]:
    one_at_a_time = trio.Lock()  # a scrape competes with the broker for the GIL

    async def health() -> Response:
        await monitor.check_health()
        return json_response({"status": "alive"})

    async def ready() -> Response:
        await monitor.check_readiness()
        return json_response({"status": "ready"})

    async def metrics() -> Response:
        async with one_at_a_time:
            samples = await monitor.samples()
            text = await trio.to_thread.run_sync(render, samples, monitor.data, abandon_on_cancel=True)
        return Response(text, media_type=CONTENT_TYPE)

    return [Route(f"/{answer.__name__}", partial(_answer_probe, answer)) for answer in (health, ready, metrics)]


async def _answer_probe(answer: Callable[[], Awaitable[Response]], _: Request) -> Response:
    """Report Unavailable with its bare reason. The API's usual advice to retry does not suit a probe."""
    try:
        return await answer()
    except Unavailable as error:
        raise HttpRefusal(ErrorCode.UNAVAILABLE, str(error)) from None
