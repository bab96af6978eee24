"""Brokers that speak the wire protocol over one shared log, and misbehave on request. No I/O happens here."""

from dataclasses import dataclass, field

from msgspec.msgpack import Decoder
from msgspec.structs import replace

from quorumlog import BrokerStatus, ClusterStatus, Topic
from quorumlog.net.framing import FrameReader, encode_frame
from quorumlog.net.handshake import PREAMBLE_BYTES, ClientHello, Unwelcome, Welcome, check_preamble
from quorumlog.protocol import requests
from quorumlog.protocol.batch import MERGED_FLAG, Envelope, Kind, body_of, check_batch, next_sequence, read_batch
from quorumlog.protocol.limits import REMEMBERED_BATCHES
from quorumlog.protocol.replies import Answer, Appended, Code, Done, Failure, Fetched, Routes, Span, Status, Topics

HELLOS = Decoder(ClientHello)
SILENCE_MS = 2000


@dataclass
class ProducerState:
    epoch: int
    sequence: int = 0
    outcomes: dict = field(default_factory=dict)


@dataclass
class Log:
    batches: list = field(default_factory=list)
    producers: dict = field(default_factory=dict)
    start: int = 0
    end: int = 0


@dataclass(eq=False)
class Asked:
    """A request as it reached a broker. A script may refuse it, serve it, or keep it for later."""

    session: "Session"
    id: int
    request: object

    @property
    def broker(self):
        return self.session.broker

    @property
    def envelope(self):
        return Envelope.of(self.request.batch)

    def reply(self, reply):
        self.session.send(Answer(self.id, reply))

    def fail(self, code, message="scripted failure"):
        self.reply(Failure(code, message))

    def serve(self):
        if (reply := self.carry_out()) is not None:
            self.reply(reply)

    def carry_out(self):
        return self.session.cluster.carry_out(self)


class Session:
    """The broker's end of one connection."""

    def __init__(self, cluster, broker, write, hang_up):
        self.cluster, self.broker, self._write, self._hang_up = cluster, broker, write, hang_up
        self._preamble = b""
        self._frames = FrameReader()
        self._greeted = False
        cluster.sessions.append(self)

    def feed(self, data):
        if self.broker in self.cluster.paused:
            return
        if (missing := PREAMBLE_BYTES - len(self._preamble)) > 0:
            self._preamble, data = self._preamble + data[:missing], data[missing:]
        self._frames.feed(data)
        if not self._greeted and (hello := self._frames.next(HELLOS)):
            self._greet(hello)
        while self._greeted and self in self.cluster.sessions and (call := self._frames.next(requests.CALLS)):
            self.cluster.take(Asked(self, call.id, call.request))

    def send(self, message):
        if self in self.cluster.sessions:
            self._write(encode_frame(message))

    def close(self):
        if self in self.cluster.sessions:
            self.cluster.sessions.remove(self)
            self.cluster.standing = [asked for asked in self.cluster.standing if asked.session is not self]
            self._hang_up()

    def _greet(self, hello):
        check_preamble(self._preamble)
        if self.cluster.unwelcome:
            self.send(self.cluster.unwelcome)
        elif hello.cluster_id not in (None, self.cluster.id):
            self.send(Unwelcome("this is another cluster"))
        else:
            self._greeted = True
            self.send(Welcome(self.cluster.id, self.broker, self.cluster.silence_ms))


class FakeCluster:
    def __init__(self, addresses):
        self.id = "c" * 32
        self.addresses = addresses
        self.leader = 1
        self.silence_ms = SILENCE_MS
        self.topics = {}
        self.logs = {}
        self.sessions = []
        self.standing = []
        self.history = []
        self.scripts = {}  # by request type: what handles it in place of `Asked.serve`
        self.paused = set()
        self.unwelcome = None
        self.validator = None  # from a batch's values to a Kind
        self._topics_made = 0

    def create(self, name, partitions=1, topic_id=None):
        self._topics_made += 1
        topic = Topic(name, topic_id or f"{self._topics_made:032x}", partitions, 3, None, None, 1024)
        self.topics[name] = topic
        self.logs[topic.id] = [Log() for _ in range(partitions)]
        return topic

    def delete(self, name):
        del self.logs[self.topics.pop(name).id]

    def log(self, topic="t", partition=0):
        return self.logs[self.topics[topic].id][partition]

    def records(self, topic="t", partition=0):
        batches = self.log(topic, partition).batches
        return [record for batch in batches for record in read_batch(batch, topic, partition)]

    def values(self, topic="t", partition=0):
        return [record.value for record in self.records(topic, partition)]

    def seen(self, kind):
        return [asked for asked in self.history if isinstance(asked.request, kind)]

    def hold(self, kind):
        """Keep requests of this kind unanswered, in the list that is returned."""
        held = []
        self.scripts[kind] = held.append
        return held

    def release(self, kind, held):
        del self.scripts[kind]
        for asked in held:
            asked.serve()

    def script(self, kind, *steps):
        """Give each of the next requests of this kind to one step, and serve the rest."""
        remaining = iter(steps)
        self.scripts[kind] = lambda asked: next(remaining, Asked.serve)(asked)

    def disconnect(self, broker=None):
        for session in list(self.sessions):
            if broker in (None, session.broker):
                session.close()

    def take(self, asked):
        self.history.append(asked)
        self.scripts.get(type(asked.request), Asked.serve)(asked)

    def carry_out(self, asked):
        request = asked.request
        if hasattr(request, "partition") and request.partition.topic_id not in self.logs:
            return Failure(Code.TOPIC_NOT_FOUND, "the topic was deleted")
        match request:
            case requests.Append():
                return self._append(self._log_of(request), request.batch)
            case requests.Positions():
                return Span(self._log_of(request).start, self._log_of(request).end)
            case requests.Fetch():
                return self._fetch(asked)
            case requests.Cancel():
                self.standing = [each for each in self.standing if (each.session, each.id) != (asked.session, asked.id)]
                return None
            case requests.Locate(topic=name) if name in self.topics:
                return Routes(self.topics[name], [self.leader] * self.topics[name].partitions, self.addresses)
            case requests.Locate(topic=name):
                return Failure(Code.TOPIC_NOT_FOUND, f"there is no topic {name}")
            case requests.CreateTopic(name=name):
                topic = self.topics.get(name) or self.create(name, request.partitions, request.topic_id)
                return Topics([topic]) if topic.id == request.topic_id else Failure(Code.TOPIC_EXISTS, "it exists")
            case requests.DeleteTopic():
                for name in [name for name, topic in self.topics.items() if topic.id == request.topic_id]:
                    self.delete(name)
            case requests.AlterTopic():
                [topic] = [topic for topic in self.topics.values() if topic.id == request.topic_id]
                return Topics([replace(topic, retention_ms=request.retention_ms)])
            case requests.ListTopics():
                return Topics(list(self.topics.values()))
            case requests.GetStatus():
                brokers = [BrokerStatus(broker, address, True) for broker, address in self.addresses.items()]
                return Status(ClusterStatus(self.id, self.leader, brokers, []))
        return Done()

    def _log_of(self, request):
        return self.logs[request.partition.topic_id][request.partition.number]

    def _append(self, log, batch):
        envelope = Envelope.of(batch)
        check_batch(envelope, batch)
        state = log.producers.get(envelope.producer_id)
        if state and envelope.epoch < state.epoch:
            return Failure(Code.REJECTED, "the epoch is over")
        if state is None or envelope.epoch > state.epoch:
            state = ProducerState(envelope.epoch)
        if envelope.sequence in state.outcomes:
            return state.outcomes[envelope.sequence]
        if envelope.sequence < state.sequence:
            return Failure(Code.FORGOTTEN, "the batch is too old")
        if envelope.sequence > state.sequence:
            return Failure(Code.SEQUENCE_GAP, "the batch does not follow")
        outcome = Appended(self._verdict(envelope, batch), log.end, "the validator said no")
        log.producers[envelope.producer_id] = state
        state.sequence = next_sequence(envelope.sequence, envelope.count)
        state.outcomes = dict([*state.outcomes.items(), (envelope.sequence, outcome)][-REMEMBERED_BATCHES:])
        if outcome.kind == Kind.RECORDS:
            envelope.first_position = log.end
            log.batches.append(envelope.wrap(body_of(batch)))
            log.end += envelope.count
            standing, self.standing = self.standing, []
            for asked in standing:
                asked.serve()
        return outcome

    def _verdict(self, envelope, batch):
        if self.validator is None:
            return Kind.RECORDS
        if envelope.flags & MERGED_FLAG:
            return Kind.UNMERGED
        return self.validator([record.value for record in read_batch(batch, "", 0)])

    def _fetch(self, asked):
        request, log = asked.request, self._log_of(asked.request)
        if request.wait and request.position >= log.end:
            self.standing.append(asked)
            return None
        batches, size = [], 0
        for batch in log.batches if request.position >= log.start else ():
            if Envelope.of(batch).end_position > request.position:
                size += len(batch)
                if size > request.max_bytes and (batches or request.wait):
                    break
                batches.append(batch)
        return Fetched(batches, log.start, log.end)


def refuse(code, message="scripted failure"):
    return lambda asked: asked.fail(code, message)


def lose_answer(asked):
    asked.carry_out()
    asked.session.close()
