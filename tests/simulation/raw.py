"""A client that sends just what it is told to, for what the client library would never do."""

from quorumlog.net.framing import encode_frame
from quorumlog.net.handshake import GREETINGS, ClientHello, greet
from quorumlog.net.stream import receive
from quorumlog.protocol.replies import ANSWERS, Pulse
from quorumlog.protocol.requests import Call

from .network import Port, address_of
from .process import Process


class Raw:
    @classmethod
    async def connect(cls, cluster, broker, host="raw"):
        self, port = cls(), Port(cluster.network, host, Process())
        self.stream, self.frames, _ = await greet(port.connect, address_of(broker), ClientHello(), GREETINGS)
        self.last_id = 0
        return self

    def encode(self, *requests):
        calls = [Call(self.last_id + n, request) for n, request in enumerate(requests, 1)]
        self.last_id += len(calls)
        return b"".join(map(encode_frame, calls))

    async def send(self, *requests):
        await self.stream.send(self.encode(*requests))

    async def answer(self):
        while (answer := self.frames.next(ANSWERS)) is None or isinstance(answer.reply, Pulse):
            if answer is None:
                self.frames.feed(await receive(self.stream))
        return answer

    async def reply(self):
        return (await self.answer()).reply
