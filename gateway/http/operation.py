"""One method of one route. The same types decode its requests and describe it in /openapi.json."""

from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

import msgspec
import trio
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from quorumlog.client.async_client import AsyncClient
from quorumlog.client.internal import send_request
from quorumlog.protocol.limits import MAX_TOPIC_CHARACTERS
from quorumlog.protocol.replies import Routes
from quorumlog.protocol.requests import Locate

from .ambiguity import check_fields
from .clients import CLIENT
from .errors import ErrorCode, HttpRefusal, json_response
from .memory import HttpMemory

Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
TopicName = Annotated[
    str,
    Meta(
        min_length=1,
        max_length=MAX_TOPIC_CHARACTERS,
        examples=["orders"],
        extra_json_schema={"pattern": "^[A-Za-z0-9._-]+$"},
    ),
]


class Input(Struct, forbid_unknown_fields=True, kw_only=True):
    """A misspelt name is refused, since a condition that was ignored would be a wrong write."""


class NoParameters(Input):
    pass


class InTopic(Input):
    topic: TopicName


class HttpService:
    """What every request shares."""

    def __init__(self, memory: HttpMemory) -> None:
        self.memory = memory
        self._waits: set[trio.CancelScope] = set()
        self.stopping = False

    @property
    def client(self) -> AsyncClient:
        """The client that carries this request's token."""
        return CLIENT.get()

    async def locate(self, request: Locate) -> Routes:
        """Unlike a list of the topics, this needs no quorum of the catalog."""
        routes = await send_request(self.client, request)
        assert isinstance(routes, Routes)
        return routes

    @contextmanager
    def wait(self, seconds: float) -> Iterator[None]:
        """Bounds a wait for new records. It ends early when the listener stops."""
        with trio.move_on_after(0 if self.stopping else seconds) as scope:
            self._waits.add(scope)
            try:
                yield
            finally:
                self._waits.remove(scope)

    def stop(self) -> None:
        self.stopping = True
        for scope in self._waits:
            scope.cancel()


class Operation(Struct, frozen=True):
    """`handler` takes the service and the `parameters` of path and query, then the `body` if there is one.

    If it `streams`, it takes the request too. It returns a `result`, or a Response. Its docstring is the summary.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    parameters: type[Input] = NoParameters
    body: type[Input] | None = None
    result: type | None = None
    status: int = 200
    streams: bool = False

    async def answer(self, service: HttpService, request: Request) -> Response:
        arguments: list[object] = [self._parameters(request)]
        if self.body:
            arguments.append(self._body(self.body, request))
        elif request.state.body.strip() not in (b"", b"null"):
            self._body(NoParameters, request)  # or a DELETE whose body names one partition would delete them all
        if self.streams:
            arguments.append(request)
        result = await self.handler(service, *arguments)
        if isinstance(result, Response):
            return result
        return Response(status_code=self.status) if result is None else json_response(result, self.status)

    def _parameters(self, request: Request) -> Input:
        try:
            pairs = [(name, unquote(text, errors="strict")) for name, text in request.path_params.items()]
            pairs += parse_qsl(request.scope["query_string"].decode(), keep_blank_values=True, errors="strict")
        except UnicodeDecodeError:
            raise bad_request("the URL is not UTF-8: give a key of other bytes as key_base64") from None
        values: dict[str, str] = {}
        for name, text in pairs:
            if name in values:
                raise bad_request(f"the parameter {name!r:.100} is given twice: give it once")
            # A + that was not escaped arrives as a space, which base64 never has.
            values[name] = text.replace(" ", "+") if name.endswith("_base64") else text
        try:
            return msgspec.convert(values, self.parameters, strict=False)
        except msgspec.ValidationError as error:
            raise bad_request(f"a parameter is wrong ({error!s:.300}): {self._see()}") from None

    def _body(self, kind: type[Input], request: Request) -> Input:
        """Decode the body as JSON whatever its Content-Type, because `curl -d` labels everything as a form."""
        body = request.state.body.removeprefix(BOM_UTF8)
        try:
            decoded = msgspec.json.decode(body, type=kind)
        except msgspec.ValidationError as error:
            raise bad_request(f"the body is wrong ({error!s:.300}): {self._see()}") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if encoding := request.headers.get("content-encoding"):
                raise bad_request(f"the body has Content-Encoding {encoding!r:.100}: send plain JSON") from None
            raise bad_request(f"the body is not JSON in UTF-8 ({error!s:.300}): {self._see()}") from None
        check_fields(body)
        return decoded

    def _see(self) -> str:
        return f"/openapi.json shows what {self.method} {self.path} takes"


def bad_request(message: str) -> HttpRefusal:
    return HttpRefusal(ErrorCode.BAD_REQUEST, message)
