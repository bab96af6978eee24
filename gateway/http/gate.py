"""Middleware that refuses cross-origin and unauthenticated requests, bounds bodies, and cancels abandoned work."""

import trio
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quorumlog.client.async_client import AsyncClient
from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.limits import KIB, MIB
from quorumlog.runtime.budget import Holding

from .ambiguity import check_headers
from .clients import Clients, acting_as, is_public
from .errors import ErrorCode, HttpRefusal
from .events import failure_response
from .memory import COPIES, HttpMemory
from .origins import check_origin

MAX_BODY_BYTES = 16 * MIB  # room for a whole batch in base64
BODY_TIMEOUT_S = 60.0
ROOM_TIMEOUT_S = 10.0
_LINGER_S = 5.0
_STEP_BYTES = 256 * KIB

_TOO_LARGE = "a request's body is limited to 16 MiB: split the request"


class Gate:
    """Wraps the app. It reads the whole body first, and the routes find it in `request.state.body`."""

    def __init__(self, app: ASGIApp, clients: Clients, memory: HttpMemory, *, any_host: bool) -> None:
        self._app = app
        self._clients = clients
        self._any_host = any_host
        self._memory = memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        channels = _RequestChannels(receive, send)
        chunks: list[bytes] = []
        state: dict[str, bytes] = {}
        room = Holding(self._memory.bodies)
        try:
            async with trio.open_nursery() as tasks:
                with channels.while_connected:
                    # Routes match the path as it was sent, because a group's name may hold a slash.
                    path, headers = scope["raw_path"].decode(), Headers(scope=scope)
                    client, refusal = await self._admit(path, headers)
                    refusal = refusal or await self._read_body(headers, channels, chunks, room)
                    tasks.start_soon(channels.watch)
                    if refusal:
                        await channels.refuse(failure_response(Request(scope), refusal))
                    else:
                        state["body"] = b"".join(chunks)
                        chunks.clear()
                        with acting_as(client):
                            await self._app({**scope, "path": path, "state": state}, receive, channels.send)
                tasks.cancel_scope.cancel()
        finally:
            chunks.clear()  # or a traceback would keep the body in memory until the next garbage collection
            state.clear()
            room.set(0)

    async def _admit(self, path: str, headers: Headers) -> tuple[AsyncClient | None, QuorumlogError | None]:
        """Authenticate before the body is read, so that the body of a refused request takes no memory."""
        try:
            check_headers(headers)
            check_origin(headers, any_host=self._any_host, public=is_public(path))
            return await self._clients.admit(path, headers.get("authorization")), None
        except QuorumlogError as refusal:
            return None, refusal

    async def _read_body(
        self, headers: Headers, channels: "_RequestChannels", chunks: list[bytes], room: Holding
    ) -> HttpRefusal | None:
        """Reserve room for the whole body first. Otherwise many bodies could each hold a part, and none finish."""
        pool, size_bytes = self._memory.bodies, 0
        most_bytes = MAX_BODY_BYTES if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        if most_bytes > MAX_BODY_BYTES:
            return HttpRefusal(ErrorCode.TOO_LARGE, _TOO_LARGE)
        if most_bytes:
            with trio.move_on_after(ROOM_TIMEOUT_S):
                await room.acquire(COPIES * most_bytes)
            if not room.size_bytes:
                return HttpRefusal(ErrorCode.UNAVAILABLE, f"{pool.refuse()}: send it again soon")
        try:
            with trio.fail_after(BODY_TIMEOUT_S), self._memory.watching(pool) as transfer:
                while not channels.body_ended.is_set():
                    chunks.append(await channels.receive())
                    size_bytes += len(chunks[-1])
                    if size_bytes > MAX_BODY_BYTES:
                        return HttpRefusal(ErrorCode.TOO_LARGE, _TOO_LARGE)
                    if size_bytes % _STEP_BYTES < len(chunks[-1]):
                        transfer.checks = 0
                    room.set(max(room.size_bytes, COPIES * size_bytes))  # HTTP/2 need not state a length
        except trio.TooSlowError:
            return HttpRefusal(
                ErrorCode.TOO_SLOW, f"the body stalled, or took over {BODY_TIMEOUT_S:g} s: send it again"
            )
        room.set(COPIES * size_bytes)
        return None


class _RequestChannels:
    """One request's ASGI `receive` and `send`. `while_connected` is cancelled if the client leaves early."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.while_connected = trio.CancelScope()
        self.body_ended = trio.Event()
        self._receive = receive
        self._send = send
        self._answered = False

    async def receive(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.request":
            if not message["more_body"]:
                self.body_ended.set()
            return bytes(message["body"])
        # Hypercorn also reports a disconnect from within the last send, as it readies the connection for another.
        if not self._answered:
            self.while_connected.cancel()
        return await trio.sleep_forever()

    async def watch(self) -> None:
        """Keep receiving, to notice a disconnect. The rest of a body is dropped, or it would block hypercorn."""
        while True:
            await self.receive()

    async def send(self, message: Message) -> None:
        self._answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def refuse(self, response: Response) -> None:
        """Send the refusal, and let the body finish before closing. An early close would reset the connection."""
        response.headers["connection"] = "close"
        await self.send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        with trio.move_on_after(_LINGER_S):
            await self.body_ended.wait()
        await self.send({"type": "http.response.body"})
