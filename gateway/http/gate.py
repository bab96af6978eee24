"""Stands before the routes: it refuses web pages and strangers, bounds bodies, and cancels abandoned work."""

import trio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...protocol.errors import QuorumlogError
from ...protocol.limits import MIB
from ..client.async_client import AsyncClient
from .clients import Clients, acting_as, is_public
from .errors import ErrorCode, Refusal, error_response
from .origins import check_origin

MAX_BODY_BYTES = 16 * MIB  # room for a whole batch in base64
MAX_HELD_BYTES = 256 * MIB  # the bodies of all requests that are under way
BODY_TIMEOUT_S = 60.0
_LINGER_S = 5.0

_TOO_LARGE = "a request's body is limited to 16 MiB: split the request"


class Gate:
    """The routes find the body in `request.state.body`."""

    def __init__(self, app: ASGIApp, clients: Clients, *, any_host: bool) -> None:
        self._app = app
        self._clients = clients
        self._any_host = any_host
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        exchange = _Exchange(receive, send)
        chunks: list[bytes] = []
        try:
            async with trio.open_nursery() as tasks:
                with exchange.attended:
                    # Routes match the path as it was sent, because a group's name may hold a slash.
                    path, headers = scope["raw_path"].decode(), Headers(scope=scope)
                    client, refusal = await self._admit(path, headers)
                    refusal = refusal or await self._read_body(headers, exchange, chunks)
                    tasks.start_soon(exchange.watch)
                    if refusal:
                        await exchange.refuse(refusal)
                    else:
                        own = {"path": path, "state": {"body": b"".join(chunks)}}
                        with acting_as(client):
                            await self._app({**scope, **own}, receive, exchange.send)
                tasks.cancel_scope.cancel()
        finally:
            self._held_bytes -= sum(map(len, chunks))

    async def _admit(self, path: str, headers: Headers) -> tuple[AsyncClient | None, QuorumlogError | None]:
        """This comes before the body, so that a stranger's takes no memory."""
        try:
            check_origin(headers, any_host=self._any_host, public=is_public(path))
            return await self._clients.admit(path, headers.get("authorization")), None
        except QuorumlogError as refusal:
            return None, refusal

    async def _read_body(self, headers: Headers, exchange: "_Exchange", chunks: list[bytes]) -> Refusal | None:
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return Refusal(ErrorCode.TOO_LARGE, _TOO_LARGE)
        size_bytes = 0
        with trio.move_on_after(BODY_TIMEOUT_S):
            while not exchange.body_ended.is_set():
                chunk = await exchange.receive()
                size_bytes += len(chunk)
                if size_bytes > MAX_BODY_BYTES:
                    return Refusal(ErrorCode.TOO_LARGE, _TOO_LARGE)
                if self._held_bytes + len(chunk) > MAX_HELD_BYTES:
                    return Refusal(ErrorCode.UNAVAILABLE, "too many large requests are under way: send it again soon")
                self._held_bytes += len(chunk)
                chunks.append(chunk)
            return None
        return Refusal(ErrorCode.TOO_SLOW, f"the body did not arrive within {BODY_TIMEOUT_S:g} s: send it again")


class _Exchange:
    """One request's two directions. `attended` is cancelled if the client leaves before its answer."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.attended = trio.CancelScope()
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
            self.attended.cancel()
        return await trio.sleep_forever()

    async def watch(self) -> None:
        """What is left of a body is dropped. Unread, it would block hypercorn for good."""
        while True:
            await self.receive()

    async def send(self, message: Message) -> None:
        self._answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def refuse(self, refusal: QuorumlogError) -> None:
        """Closing on a client that is still sending resets the connection, and it would never see the reason."""
        response = error_response(refusal)
        response.headers["connection"] = "close"
        await self.send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        with trio.move_on_after(_LINGER_S):
            await self.body_ended.wait()
        await self.send({"type": "http.response.body"})
