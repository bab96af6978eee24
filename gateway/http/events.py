"""Records as server-sent events. An event's id is its record's position."""

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...protocol.errors import QuorumlogError
from ...protocol.json_records import json_record
from ...protocol.records import Record
from ..client.readers import AsyncReader
from .errors import ErrorBody, error_of
from .operation import Service

EVENT_STREAM = "text/event-stream"
KEEP_ALIVE_S = 15.0

_KEEP_ALIVE = b": keep-alive\n\n"


class EventStream(Response):
    """It closes the reader. Starlette's StreamingResponse wants an async generator, which could not when cancelled."""

    def __init__(self, service: Service, reader: AsyncReader, first_id: int | None) -> None:
        self.status_code = 200
        # The last header keeps nginx from holding events back.
        self.init_headers({"content-type": EVENT_STREAM, "cache-control": "no-store", "x-accel-buffering": "no"})
        self._service = service
        self._reader = reader
        self._opening = _KEEP_ALIVE if first_id is None else b"id: %d\n\n" % first_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunk, farewell = self._opening, b""
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while chunk and not self._service.stopping:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                del chunk  # or each stream that waits would keep its last
                chunk = await self._next_chunk()
        except QuorumlogError as error:
            farewell = b"event: error\ndata: %b\n\n" % msgspec.json.encode(ErrorBody(error_of(error)))
        finally:
            await self._reader.aclose()
        await send({"type": "http.response.body", "body": farewell})

    async def _next_chunk(self) -> bytes:
        """Empty once the limit is reached."""
        with self._service.wait(KEEP_ALIVE_S):
            return b"".join(map(_event, await anext(self._reader.batches(), [])))
        return _KEEP_ALIVE


def _event(record: Record) -> bytes:
    return b"id: %d\ndata: %b\n\n" % (record.position, msgspec.json.encode(json_record(record)))
