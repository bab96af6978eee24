"""Records as server-sent events. An event's id is the checkpoint that follows its record."""

import re

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quorumlog.client.readers import AsyncReader
from quorumlog.protocol.checkpoint import Checkpoint, checkpoint_after
from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.json_records import json_record
from quorumlog.protocol.records import Record

from .errors import ErrorBody, ErrorCode, error_of, error_response
from .operation import HttpService

EVENT_STREAM = "text/event-stream"
KEEP_ALIVE_S = 15.0

_KEEP_ALIVE = b": keep-alive\n\n"
# The last header keeps nginx from holding events back.
_HEADERS = {"content-type": EVENT_STREAM, "cache-control": "no-store", "x-accel-buffering": "no"}
_DECLINED = re.compile(r";\s*q=0(\.0*)?\s*$")  # in Accept, q=0 means "not this"


def wants_events(request: Request) -> bool:
    reads = request.method == "GET" and re.fullmatch(rb"/v1/topics/.+/records", request.scope["raw_path"])
    kinds = ",".join(request.headers.getlist("accept")).lower().split(",")
    return bool(reads) and any(EVENT_STREAM in kind and not _DECLINED.search(kind) for kind in kinds)


def failure_response(request: Request, cause: Exception) -> Response:
    """An EventSource gives up for good on any status but 200. So an outage is a stream that ends, and it reconnects."""
    if error_of(cause).code is ErrorCode.UNAVAILABLE and wants_events(request):
        # By the standard, an event with no id on a new connection makes the client forget its last one.
        last_id = request.headers.get("last-event-id")
        place = b"id: %b\n" % last_id.encode("latin-1") if last_id else b""
        return Response(place + _error_event(cause), headers=_HEADERS)
    return error_response(cause)


class EventStream(Response):
    """Streams a reader's records, and closes the reader at the end.

    Starlette's StreamingResponse needs an async generator, which cannot close the reader when it is cancelled.
    """

    def __init__(self, service: HttpService, reader: AsyncReader, first_id: Checkpoint | None) -> None:
        self.status_code = 200
        self.init_headers(_HEADERS)
        self._service = service
        self._reader = reader
        self._opening = _KEEP_ALIVE if first_id is None else f"id: {first_id}\n\n".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunk, last_chunk = self._opening, b""
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while chunk and not self._service.stopping:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                del chunk  # or every idle stream would keep its last chunk in memory
                chunk = await self._next_chunk()
        except QuorumlogError as error:
            last_chunk = _error_event(error)
        finally:
            await self._reader.aclose()
        await send({"type": "http.response.body", "body": last_chunk})

    async def _next_chunk(self) -> bytes:
        """The next events, or a keepalive if none come in time. Empty once the reader's limit is reached."""
        with self._service.wait(KEEP_ALIVE_S):
            return b"".join(map(_event, await anext(self._reader.batches(), [])))
        return _KEEP_ALIVE


def _error_event(cause: Exception) -> bytes:
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(ErrorBody(error_of(cause)))


def _event(record: Record) -> bytes:
    return b"id: %b\ndata: %b\n\n" % (str(checkpoint_after(record)).encode(), msgspec.json.encode(json_record(record)))
