"""One `append` or `append_batch` call: it checks the arguments, finds the partition, and submits to its pipeline."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from quorumlog.client import arguments
from quorumlog.client.arguments import NO_HEADERS, HeadersLike
from quorumlog.client.dependencies import NS_PER_MS
from quorumlog.client.routing.exchange import Lookup, gave_up
from quorumlog.client.routing.routes import WATCH_INTERVAL_S, ClientRouter, Route
from quorumlog.client.routing.scheduler import Callback, OnDone
from quorumlog.protocol.batch import NO_OPTIONS, Envelope, Options, pack_batch
from quorumlog.protocol.columns import RECORD_OVERHEAD_BYTES, Columns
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
    count: int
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
    wall_ns: Callable[[], int],
) -> Draft:
    """A batch of one, without the work of turning rows into columns."""
    topic = arguments.topic_name(topic)
    # The usual record has nothing to convert and is far within the limits, so it is spared the calls that see to that.
    if type(value) is bytes and partition is timestamp is None and headers is NO_HEADERS and options is NO_OPTIONS:
        keys = () if key is None else (arguments.data("a key", key) or b"",)
        size_bytes = len(value) + (len(keys[0]) if keys else 0) + RECORD_OVERHEAD_BYTES
        if size_bytes <= BATCH_BYTES:
            columns = Columns(keys, (value,), (wall_ns() // NS_PER_MS,))
            return Draft(topic, None, keys, columns, 1, size_bytes, options)
    partition = arguments.optional_number("partition", partition)
    fields = arguments.fields_of(value, *_shared_fields(key, headers, timestamp, wall_ns))
    stored, own_key, own_headers, own_timestamp, size_bytes = fields
    keys = () if own_key is None else (own_key,)
    columns = Columns(keys, (stored,), (own_timestamp,), (own_headers,) if own_headers else ())
    return Draft(topic, partition, keys, _content(columns, size_bytes, options), 1, size_bytes, options)


def draft_batch(
    topic: str,
    values: Iterable[Data | Event],
    key: Data,
    partition: int | None,
    headers: HeadersLike,
    timestamp: int | None,
    options: Options,
    wall_ns: Callable[[], int],
) -> Draft:
    topic, partition = arguments.topic_name(topic), arguments.optional_number("partition", partition)
    if type(values) is not list and isinstance(values, str | bytes | bytearray | memoryview | Mapping | Event):
        raise TypeError(f"append_batch takes a list of values, not one {type(values).__name__}; use append")
    shared, values = _shared_fields(key, headers, timestamp, wall_ns), list(values)
    if not values:
        raise Rejected(f"a batch holds from 1 to {MAX_BATCH_RECORDS:,} records; this one has none")
    if set(map(type, values)) == {bytes}:
        columns, size_bytes = _columns_of_bytes(cast(list[bytes], values), *shared)
    else:
        records = [arguments.fields_of(value, *shared) for value in values]
        stored, keys, each_headers, timestamps, sizes = zip(*records, strict=True)
        columns, size_bytes = compact_columns(keys, stored, timestamps, each_headers), sum(sizes)
    distinct_keys = [key for key in dict.fromkeys(columns.keys) if key is not None]
    content = _content(columns, size_bytes, options)
    return Draft(topic, partition, distinct_keys, content, len(values), size_bytes, options)


def _columns_of_bytes(values: list[bytes], key: bytes | None, headers: Headers, timestamp: int) -> tuple[Columns, int]:
    """With their size, and with no Python call for each. All share the other fields, so the longest stands for all."""
    count, longest = len(values), max(values, key=len)
    *_, longest_bytes = arguments.fields_of(longest, key, headers, timestamp)
    columns = Columns(() if key is None else [key] * count, values, (timestamp,), [headers] * count if headers else ())
    return columns, sum(map(len, values)) + (longest_bytes - len(longest)) * count


def _shared_fields(
    key: Data, headers: HeadersLike, timestamp: int | None, wall_ns: Callable[[], int]
) -> tuple[bytes | None, Headers, int]:
    stamp = wall_ns() // NS_PER_MS if timestamp is None else arguments.number("timestamp", timestamp)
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
    """Owns the client's pipelines, one for each partition, and its calls until their outcomes."""

    def __init__(self, router: ClientRouter) -> None:
        self.router = router
        self._pipelines: dict[str, tuple[Route, dict[int, Pipeline]]] = {}
        self._lookups: dict[str, tuple[Lookup, dict[_AppendCall, None]]] = {}
        # All calls have the same timeout, so they are due in the order in which they came, and one watch serves them.
        self.deadlines: dict[_AppendCall, float] = {}
        self._watch = 0

    def pipeline(self, route: Route, number: int) -> Pipeline:
        known = self._pipelines.get(route.topic.name)
        if known is None or known[0] is not route:
            known = self._pipelines[route.topic.name] = route, {}
        if (pipeline := known[1].get(number)) is None:
            pipeline = known[1][number] = Pipeline(self.router, route, number)
        return pipeline

    def start(self, draft: Draft, done: OnDone[Ack]) -> Callback:
        call, scheduler = _AppendCall(self, draft, done), self.router.scheduler
        self.deadlines[call] = deadline = scheduler.new_deadline()
        if not self._watch:
            self._watch = scheduler.watch(deadline, self._expire_due)
        route = self.router.routes.get(draft.topic)
        # What does not fit the topic that we remember may fit the one that bears its name now.
        if route is None or self._must_look_up(draft, route) or call.place(route) is not None:
            self.look_up(draft.topic, call)
        return call.abandon

    def _must_look_up(self, draft: Draft, route: Route) -> bool:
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

    def _expire_due(self, reason: str | None) -> None:
        """The watch is not moved as calls finish, so most often it finds none that is due."""
        self._watch, now = 0, self.router.scheduler.now()
        for call, deadline in list(self.deadlines.items()):
            if reason is None and deadline > now:
                self._watch = self.router.scheduler.watch(deadline, self._expire_due)
                return
            if call in self.deadlines:
                call.expire(reason)


class _AppendCall(Struct, eq=False):
    """One call, until its outcome. If its topic turns out to be deleted, it tries the one that has the name now."""

    appender: Appender
    draft: Draft
    done: OnDone[Ack]
    placed: tuple[Route, Pipeline, Submission] | None = None  # or else it waits for a look-up
    refused_by: Route | None = None

    def place(self, route: Route) -> Rejected | None:
        draft = self.draft
        try:
            number = draft.partition_on(route)
        except Rejected as error:
            return error
        if draft.options.source is not None:
            route.has_sources = True
        pipeline = self.appender.pipeline(route, number)
        submission = Submission(draft.content, draft.count, draft.size_bytes)
        self.placed = route, pipeline, submission
        pipeline.submit(submission, self._answered)
        return None

    def found(self, outcome: Route | Exception) -> None:
        if isinstance(outcome, Exception):
            self._finish(outcome)
        elif outcome is self.refused_by:
            self._finish(TopicNotFound(f"topic {self.draft.topic} is being deleted"))
        elif error := self.place(outcome):
            self._finish(error)

    def abandon(self) -> None:
        if self.appender.deadlines.pop(self, None) is None:
            return
        if self.placed:
            _, pipeline, submission = self.placed
            pipeline.abandon(submission)
        else:
            self.appender.stop_looking(self.draft.topic, self)

    def expire(self, reason: str | None) -> None:
        if self.placed:
            _, pipeline, submission = self.placed
            pipeline.expire(submission, reason)
        else:
            problem = self.appender.stop_looking(self.draft.topic, self)
            self._finish(self.appender.router.pool.error(gave_up(self.appender.router, reason, problem)))

    def _answered(self, outcome: Ack | QuorumlogError) -> None:
        placed, self.placed = self.placed, None
        if placed and isinstance(outcome, TopicNotFound):
            self.refused_by = placed[0]
            self.appender.look_up(self.draft.topic, self)
        else:
            self._finish(outcome)

    def _finish(self, outcome: Ack | Exception) -> None:
        if self.appender.deadlines.pop(self, None) is not None:
            self.done(outcome)
