"""The native listener: serves one client's connection, and holds back a client that is ahead of its answers."""

import logging
from functools import partial

import trio
from msgspec.structs import replace

from ..partitions.clock import Clock
from ..partitions.doorbell import Doorbell
from ..protocol.errors import ProtocolError
from ..protocol.framing import FrameReader, encode_frame
from ..protocol.limits import MAX_FETCH_BYTES, MAX_TOPIC_PARTITIONS, MIB
from ..protocol.replies import Answer, Code, Failure, Fetched, Pulse, Reply
from ..protocol.requests import (
    CALLS,
    Append,
    Call,
    Cancel,
    CommitPositions,
    DeleteTopic,
    DescribeGroup,
    Fetch,
    GetStatus,
    GroupHeartbeat,
    JoinGroup,
    ListGroups,
    ListTopics,
    Locate,
    MoveReplicas,
    Request,
    SyncGroup,
)
from .caller import Caller
from .client.connection import ByteStream, receive
from .outlet import Outlet
from .router import Routed

WINDOW_BYTES = 32 * MIB  # requests under way and answers not yet sent, on one connection
# These can wait for ever. If they filled the window, the Cancel that ends them would never be read.
MAX_STANDING_CALLS = 100_000
_CALL_OVERHEAD_BYTES = 512
_CALLS_AT_ONCE = 256  # before other tasks get a turn
_FAREWELL_S = 0.25

_TOO_MANY_STAND = Failure(Code.UNAVAILABLE, f"a connection may follow up to {MAX_STANDING_CALLS:,} partitions at once")

logger = logging.getLogger(__name__)


class NativeConnection:
    def __init__(self, stream: ByteStream, frames: FrameReader, caller: Caller, clock: Clock) -> None:
        self._stream = stream
        self._frames = frames
        self._caller = caller
        self._clock = clock
        self._room = Doorbell()
        self._outlet = Outlet(stream, clock, self._room.ring)
        self._costs: dict[int, int] = {}  # of each call that is owed an answer; 0 for one that stands
        self._routed: dict[int, Routed] = {}
        self._held_bytes = 0
        self._standing_calls = 0
        self._ended = False

    async def run(self) -> None:
        """Until the connection ends. The caller closes the stream."""
        problem = None
        try:
            async with trio.open_nursery() as tasks:
                tasks.start_soon(self._outlet.run)
                await self._read()
        except* OSError:
            pass
        except* ProtocolError as errors:
            problem = str(errors.exceptions[0])
        finally:
            self._ended = True  # a pulse could land in the middle of the farewell
            self._costs.clear()
            for routed in self._routed.values():
                if routed.cancel:
                    routed.cancel()
        if problem is not None:
            logger.warning("closed a client's connection: %s", problem)
            if not self._outlet.unsent_bytes:
                await say_farewell(self._stream, self._clock, Answer(0, Failure(Code.REJECTED, problem)))

    def pulse(self) -> None:
        """Show a client that is waiting on this broker that it is alive."""
        if (self._costs or self._frames.mid_frame) and not self._outlet.unsent_bytes and not self._ended:
            self._outlet.put(Answer(0, Pulse()))

    async def _read(self) -> None:
        while True:
            for count, call in enumerate(self._frames.drain(CALLS), 1):
                self._begin(call)
                if count % _CALLS_AT_ONCE == 0:
                    await trio.lowlevel.checkpoint()
                while self._held_bytes + self._outlet.unsent_bytes > WINDOW_BYTES:
                    await self._room.wait()
            self._frames.feed(await receive(self._stream))

    def _begin(self, call: Call) -> None:
        if isinstance(call.request, Cancel):
            if (routed := self._routed.get(call.id)) and routed.cancel:
                routed.cancel()
                self._finish(call.id)
            return
        if call.id == 0 or call.id in self._costs:
            raise ProtocolError(f"call id {call.id} is reserved or already in use")
        self._costs[call.id] = cost = _cost_bytes(call.request)
        self._held_bytes += cost
        self._standing_calls += not cost
        if not cost and self._standing_calls > MAX_STANDING_CALLS:
            self._respond(call.id, _TOO_MANY_STAND)
            return
        routed = self._caller.route(call.request, partial(self._respond, call.id))
        if call.id in self._costs:
            self._routed[call.id] = routed

    def _respond(self, call_id: int, reply: Reply) -> None:
        if (cost := self._costs.get(call_id)) is not None:
            if not cost and isinstance(reply, Fetched) and self._outlet.unsent_bytes > WINDOW_BYTES:
                reply = replace(reply, batches=[])  # the client is not reading, and can fetch them when it is
            self._outlet.put(Answer(call_id, reply))
            self._finish(call_id)

    def _finish(self, call_id: int) -> None:
        cost = self._costs.pop(call_id)
        self._held_bytes -= cost
        self._standing_calls -= not cost
        self._routed.pop(call_id, None)
        self._room.ring()


def _cost_bytes(request: Request) -> int:
    """About the larger of the request and its reply."""
    match request:
        case Append():
            return _CALL_OVERHEAD_BYTES + len(request.batch)
        case Fetch(wait=True) | DeleteTopic() | MoveReplicas() | GroupHeartbeat() | JoinGroup() | SyncGroup():
            return 0
        case Fetch():
            return max(MIB, min(request.max_bytes, MAX_FETCH_BYTES))
        case GetStatus() | ListTopics() | ListGroups() | DescribeGroup():
            return MIB
        case CommitPositions():
            return _CALL_OVERHEAD_BYTES + sum(100 + len(saved.note) for saved in request.positions)
        case Locate():
            return _CALL_OVERHEAD_BYTES + 5 * MAX_TOPIC_PARTITIONS
    return _CALL_OVERHEAD_BYTES


async def say_farewell(stream: ByteStream, clock: Clock, message: object) -> None:
    """Closing a socket with unread bytes resets it, and the reason would be lost, so they are read for a moment."""
    with clock.move_on_after(_FAREWELL_S):
        try:
            await stream.send(encode_frame(message))
            while True:
                await receive(stream)
                await trio.lowlevel.checkpoint()
        except OSError:
            pass
