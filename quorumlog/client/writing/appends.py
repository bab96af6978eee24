"""One `append` or `append_batch` call: it checks the arguments, finds the partition, and submits to its pipeline."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from quorumlog.client import arguments
from quorumlog.client.arguments import HeadersLike
from quorumlog.client.routing.exchange import Lookup, gave_up
from quorumlog.client.routing.routes import WATCH_INTERVAL_S, ClientRouter, Route
from quorumlog.client.routing.scheduler import Callback, OnDone
from quorumlog.protocol.batch import NO_OPTIONS, Envelope, Options, pack_batch
from quorumlog.protocol.columns import Columns
from quorumlog.protocol.errors import QuorumlogError, Rejected, TopicNotFound
from quorumlog.protocol.limits import MAX_BATCH_RECORDS
from quorumlog.protocol.partitioner import partition_for_key
from quorumlog.protocol.records import Ack, Data, Event, Headers
from quorumlog.protocol.requests import Locate

from .batches import Submission
from .pipeline import BATCH_BYTES, Pipeline


class Draft(Struct):
    """A call's checked arguments, before it has a partition. `keys` are the distinct keys of its records."""

    topic: str
    partition: int | None
    keys: Sequence[bytes]
    content: Columns | tuple[Envelope, bytes]
    size_bytes: int
    options: Options

    def partition_on(self, route: Route) -> int:
        if self.partition is not None:
            return route.checked(self.partition, self.keys)
        if not self.keys or route.topic.partitions == 1:
            if self.options is not NO_OPTIONS and route.topic.partitions > 1:
                raise Rejected("a condition or a source belongs to one partition: give a key or a partition")
            return route.next_in_turn()
        number = partition_for_key(self.keys[0], route.topic.partitions)
        if any(partition_for_key(key, route.topic.partitions) != number for key in self.keys[1:]):
            raise Rejected("a batch goes to one partition, and these keys span several; append them apart")
        return number


def draft_record(
    topic: str,
    value: Data | Event,
    key: Data,
    partition: int | None,
    headers: HeadersLike,
    timestamp: int | None,
    options: Options,
    wall_ms: Callable[[], int],
) -> Draft:
    """A batch of one, without the work of turning rows into columns."""
    topic, partition = arguments.topic_name(topic), arguments.optional_number("partition", partition)
    fields = arguments.fields_of(value, *_shared_fields(key, headers, timestamp, wall_ms))
    stored, own_key, own_headers, own_timestamp, size_bytes = fields
    keys = () if own_key is None else (own_key,)
    columns = Columns(keys, (stored,), (own_timestamp,), (own_headers,) if own_headers else ())
    return Draft(topic, partition, keys, _content(columns, size_bytes, options), size_bytes, options)


def draft_batch(
    topic: str,
    values: Iterable[Data | Event],
    key: Data,
    partition: int | None,
    headers: HeadersLike,
    timestamp: int | None,
    options: Options,
    wall_ms: Callable[[], int],
) -> Draft:
    topic, partition = arguments.topic_name(topic), arguments.optional_number("partition", partition)
    if type(values) is not list and isinstance(values, str | bytes | bytearray | memoryview | Mapping | Event):
        raise TypeError(f"append_batch takes a list of values, not one {type(values).__name__}; use append")
    shared = _shared_fields(key, headers, timestamp, wall_ms)
    records = [arguments.fields_of(value, *shared) for value in values]
    if not records:
        raise Rejected(f"a batch holds from 1 to {MAX_BATCH_RECORDS:,} records; this one has none")
    stored, keys, each_headers, timestamps, sizes = zip(*records, strict=True)
    columns = compact_columns(keys, stored, timestamps, each_headers)
    size_bytes = sum(sizes)
    distinct_keys = [key for key in dict.fromkeys(columns.keys) if key is not None]
    return Draft(topic, partition, distinct_keys, _content(columns, size_bytes, options), size_bytes, options)


def _shared_fields(
    key: Data, headers: HeadersLike, timestamp: int | None, wall_ms: Callable[[], int]
) -> tuple[bytes | None, Headers, int]:
    stamp = wall_ms() if timestamp is None else arguments.number("timestamp", timestamp)
    return arguments.data("a key", key), arguments.headers_of(headers), stamp


def _content(columns: Columns, size_bytes: int, options: Options) -> Columns | tuple[Envelope, bytes]:
    """Leave a small, plain batch as columns, which a pipeline may merge with other calls. Pack any other now.

    Packing also checks the limits on a batch, which a small one cannot exceed.
    """
    if options is NO_OPTIONS and size_bytes <= BATCH_BYTES:
        return columns
    if options.expected_version is not None:
        if len(keys := set(columns.keys)) != 1 or None in keys:
            raise Rejected("expected_version is about one key, and every record of the batch must have that key")
        options = replace(options, key=arguments.stream_key(keys.pop()))
    return pack_batch(columns, options)


def compact_columns(
    keys: Sequence[bytes | None], values: Sequence[bytes | None], timestamps: Sequence[int], headers: Sequence[Headers]
) -> Columns:
    return Columns(
        keys if any(keys) or keys.count(None) < len(keys) else (),
        values,
        timestamps[:1] if timestamps[-1] == timestamps[0] and len(set(timestamps)) == 1 else timestamps,
        headers if any(headers) else (),
    )


class Appender:
    """Owns the client's pipelines, one for each partition, and the calls that wait for a topic's route."""

    def __init__(self, router: ClientRouter) -> None:
        self.router = router
        self._pipelines: dict[str, tuple[Route, dict[int, Pipeline]]] = {}
        self._lookups: dict[str, tuple[Lookup, dict[_AppendCall, None]]] = {}

    def pipeline(self, route: Route, number: int) -> Pipeline:
        name = route.topic.name
        if name not in self._pipelines or self._pipelines[name][0] is not route:
            self._pipelines[name] = route, {}
        pipelines = self._pipelines[name][1]
        if number not in pipelines:
            pipelines[number] = Pipeline(self.router, route, number)
        return pipelines[number]

    def start(self, draft: Draft, done: OnDone[Ack]) -> Callback:
        return _AppendCall(self, draft, done).abandon

    def must_look_up(self, draft: Draft, route: Route) -> bool:
        """Whether the route must be refreshed before this call is placed.

        If keys pick the partition, it must be recent, since the topic may have gained partitions. A topic that has a
        source gains none, so only the first append with a source needs a refresh regardless of age.
        """
        if route.gone or draft.topic in self._lookups:  # calls go on in the order in which they came
            return True
        if draft.partition is not None or not draft.keys or route.topic.index_keys:
            return False
        is_old = self.router.scheduler.now() - route.refreshed_at > WATCH_INTERVAL_S
        return is_old or (draft.options.source is not None and not route.has_sources)

    def look_up(self, topic: str, call: "_AppendCall") -> None:
        """Calls share one look-up, and go on in the order in which they came."""
        if topic not in self._lookups:
            lookup = Lookup(self.router, Locate(topic, create=True), math.inf, partial(self._found, topic))
            self._lookups[topic] = lookup, {}
        self._lookups[topic][1][call] = None

    def stop_looking(self, topic: str, call: "_AppendCall") -> str:
        """Returns what has kept the look-up from succeeding."""
        lookup, calls = self._lookups[topic]
        del calls[call]
        if not calls:
            del self._lookups[topic]
            lookup.cancel()
        return lookup.problem()

    def _found(self, topic: str, outcome: Route | Exception) -> None:
        _, calls = self._lookups.pop(topic)
        for call in calls:
            call.found(outcome)


class _AppendCall:
    """One call, until its outcome. If its topic turns out to be deleted, it tries the one that has the name now."""

    __slots__ = ("_appender", "_done", "_draft", "_placed", "_refused_by", "_watch")

    def __init__(self, appender: Appender, draft: Draft, done: OnDone[Ack]) -> None:
        self._appender = appender
        self._draft = draft
        self._done: OnDone[Ack] | None = done
        self._placed: tuple[Pipeline, Submission] | None = None
        self._refused_by: Route | None = None
        scheduler = appender.router.scheduler
        self._watch = scheduler.watch(scheduler.new_deadline(), self._expire)
        route = appender.router.routes.get(draft.topic)
        # What does not fit the topic that we remember may fit the one that bears its name now.
        if route is None or appender.must_look_up(draft, route) or self._place(route) is not None:
            appender.look_up(draft.topic, self)

    def found(self, outcome: Route | Exception) -> None:
        if isinstance(outcome, Exception):
            self._finish(outcome)
        elif outcome is self._refused_by:
            self._finish(TopicNotFound(f"topic {self._draft.topic} is being deleted"))
        elif error := self._place(outcome):
            self._finish(error)

    def abandon(self) -> None:
        if self._done is None:
            return
        self._done = None
        self._appender.router.scheduler.cancel(self._watch)
        if self._placed:
            pipeline, submission = self._placed
            pipeline.abandon(submission)
        else:
            self._appender.stop_looking(self._draft.topic, self)

    def _place(self, route: Route) -> Rejected | None:
        try:
            number = self._draft.partition_on(route)
        except Rejected as error:
            return error
        route.has_sources |= self._draft.options.source is not None
        pipeline = self._appender.pipeline(route, number)
        submission = Submission(self._draft.content, self._draft.size_bytes)
        self._placed = pipeline, submission
        pipeline.submit(submission, partial(self._answered, route))
        return None

    def _answered(self, route: Route, outcome: Ack | QuorumlogError) -> None:
        self._placed = None
        if isinstance(outcome, TopicNotFound):
            self._refused_by = route
            self._appender.look_up(self._draft.topic, self)
        else:
            self._finish(outcome)

    def _expire(self, reason: str | None) -> None:
        if self._placed:
            pipeline, submission = self._placed
            pipeline.expire(submission, reason)
        else:
            problem = self._appender.stop_looking(self._draft.topic, self)
            self._finish(self._appender.router.pool.error(gave_up(self._appender.router, reason, problem)))

    def _finish(self, outcome: Ack | Exception) -> None:
        done, self._done = self._done, None
        self._appender.router.scheduler.cancel(self._watch)
        if done:
            done(outcome)
