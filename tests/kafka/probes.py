"""Requests, right and wrong, whose answers are compared with Apache Kafka's. Each probe yields names and answers."""

from kafka.record.memory_records import MemoryRecords

from tests.processes.support import wait_until
from tests.protocol.kafka_batches import CODECS, TIME_MS, batch, raw_batch, record

from .raw import Closed, Raw, fetch_fields, frame, framed, header, produce_fields

# Where Quorumlog answers otherwise on purpose: its answer, and the words of docs/kafka.md that say so.
DIFFERENCES = {
    "create on chosen brokers": (39, "Choosing a partition's brokers"),
    "default retention": ([0, [["-1", 5]]], "Nothing is deleted unless a retention is set"),
    "create compacted": (40, "Compaction by key"),
    "create with a setting of Kafka's": (40, "any other topic setting"),
    "produce bytes that are not gzip": ([87, -1], "whose records do not decode"),
    "produce the broker's time": (32, "A record must have its producer's"),
    "produce offsets with a gap": (87, "whose offsets do not count up from 0"),
    "produce no time": (32, "from 1970 on"),
    "produce in the year 3000": (0, "any time in the future"),
    "unknown producer, not from 0": ([6, -1], "is taken only when it is sent again"),
    "produce a padded number": ([87, -1], "not in their shortest form"),
    "produce an overlong number": ([87, -1], "not in their shortest form"),
    "find a transaction's coordinator": (True, "TRANSACTIONAL_ID_AUTHORIZATION_FAILED"),
    "commit a negative offset": (1, "Any other negative one"),
    "commit to a group with no name": (24, "never empty"),
    "join with a session of a second": (79, "from 0.1 s to a day"),
    "join as a static member": (35, "Static membership"),
    "leave again": (0, "Leaving twice is no error"),
    "produce in version 2": (35, "Produce 0-2"),
}


def answers(address):
    with Raw(address) as kafka:
        probes = _topics, _configs, _producing, _idempotence, _fetching, _seeking, _committing, _joining, _framing
        return {name: answer for probe in probes for name, answer in probe(kafka)}


def records_of(data):
    return [[it.offset, it.timestamp, it.value.decode()] for each in MemoryRecords(bytes(data or b"")) for it in each]


def _made(kafka, topic, partitions=1):
    assert kafka.create(topic, partitions).error_code == 0
    wait_until(lambda: all(kafka.offset(topic, -1, n).error_code == 0 for n in range(partitions)))
    return topic


def _topics(kafka):
    def described(name):
        [it] = kafka.call("Metadata", 8, topics=[{"name": name}], allow_auto_topic_creation=False).topics
        return [it.error_code, sorted([p.partition_index, p.leader_id, p.replica_nodes] for p in it.partitions)]

    def grown(name, count):
        wanted = [{"name": name, "count": count, "assignments": None}]
        return kafka.call("CreatePartitions", 1, topics=wanted, timeout_ms=30_000).results[0].error_code

    def deleted(name):
        return kafka.call("DeleteTopics", 3, topic_names=[name], timeout_ms=30_000).responses[0].error_code

    yield "metadata", described(_made(kafka, "made", 2))
    yield "metadata of an unknown topic", described("unknown")
    yield "metadata of a bad name", described("a b")
    yield "create again", kafka.create("made").error_code
    yield "create with a bad name", kafka.create("a b").error_code
    yield "create with defaults", kafka.create("defaults", -1, -1).error_code
    yield "create no partitions", kafka.create("x", 0).error_code
    yield "create no replicas", kafka.create("x", 1, 0).error_code
    yield "create too many replicas", kafka.create("x", 1, 2).error_code
    yield "create only to validate", [kafka.create("x", validate_only=True).error_code, described("x")]
    placed = [{"partition_index": 0, "broker_ids": [1]}]
    yield "create on chosen brokers", kafka.create("placed", -1, -1, assignments=placed).error_code
    yield "grow", grown("made", 3)
    yield "grow to fewer", grown("made", 2)
    yield "grow an unknown topic", grown("unknown", 2)
    yield "delete", [deleted("made"), deleted("made")]


def _configs(kafka):
    def altered(name, value, operation=0, topic="set"):
        change = {"name": name, "config_operation": operation, "value": value}
        wanted = [{"resource_type": 2, "resource_name": topic, "configs": [change]}]
        return kafka.call("IncrementalAlterConfigs", 0, resources=wanted).responses[0].error_code

    def described(topic, name):
        wanted = [{"resource_type": 2, "resource_name": topic, "configuration_keys": [name]}]
        [it] = kafka.call("DescribeConfigs", 2, resources=wanted).results
        return [it.error_code, [[each.value, each.config_source] for each in it.configs]]

    _made(kafka, "set")
    yield "default retention", described("set", "retention.ms")
    yield "set a retention", altered("retention.ms", "60000")
    wait_until(lambda: described("set", "retention.ms") == [0, [["60000", 1]]])
    yield "set a retention to words", altered("retention.ms", "long")
    yield "set an unknown setting", altered("no.such", "1")
    yield "set on an unknown topic", altered("retention.ms", "1", topic="unknown")
    yield "delete a setting", altered("retention.ms", None, 1)
    yield "settings of an unknown topic", described("unknown", "retention.ms")
    yield "create compacted", kafka.create("compacted", configs={"cleanup.policy": "compact"}).error_code
    yield "create with a setting of Kafka's", kafka.create("rolled", configs={"segment.ms": "60000"}).error_code


def _producing(kafka):
    def sent(records, topic="written", **options):
        with Raw(kafka.address) as own:
            it = own.produce(topic, records, **options)
        return [it.error_code, it.base_offset]

    _made(kafka, "written")
    one = record(0, b"a")
    for codec in CODECS:
        yield f"produce {codec}", sent(batch(b"a", b"b", codec=codec))
    yield "produce with acks=1", sent(batch(b"a"), acks=1)
    yield "produce in version 3", sent(batch(b"a"), version=3)
    before = kafka.offset("written", -1).offset
    kafka.send("Produce", 8, **produce_fields("written", batch(b"a"), acks=0))
    yield "produce with acks=0", wait_until(lambda: kafka.offset("written", -1).offset - before)
    pipelined = [kafka.send("Produce", 8, **produce_fields("written", batch(b"a"))) for _ in range(5)]
    yield "produce pipelined", [wait().responses[0].partition_responses[0].base_offset for wait in pipelined]
    yield "produce with acks=2", sent(batch(b"a"), acks=2)
    yield "produce to an unknown topic", sent(batch(b"a"), "unknown")
    yield "produce to an unknown partition", sent(batch(b"a"), partition=1)
    yield "produce to a negative partition", sent(batch(b"a"), partition=-1)
    yield "produce no bytes", sent(b"")
    yield "produce no records", sent(raw_batch(b"", 0))
    yield "produce two batches", sent(batch(b"a") * 2)
    yield "produce a cut batch", sent(batch(b"a")[:-1])
    yield "produce a flipped bit", sent(batch(b"a")[:-1] + b"\1")
    yield "produce too few records", sent(raw_batch(one, 2))
    yield "produce too many records", sent(raw_batch(one + record(1, b"b"), 1))
    yield "produce a wrong last offset", sent(raw_batch(one, 1, last=3))
    yield "produce a control batch", sent(batch(b"a", attributes=0x20))
    yield "produce a negative sequence", sent(batch(b"a", producer=(5, 0, -1)))
    for name, length in (("a padded", b"\x8e\0"), ("an overlong", b"\x8e\x80\x80\x80\x80\0")):
        it = kafka.produce(_made(kafka, name.split()[1]), raw_batch(length + record(0, b"a")[1:], 1))
        yield f"produce {name} number", [it.error_code, it.base_offset]
    yield "produce bytes that are not gzip", sent(batch(b"abc", attributes=1))
    yield "produce too large a batch", sent(batch(bytes(9 << 20)))
    yield "produce the broker's time", sent(batch(b"a", attributes=0x08))[0]
    yield "produce offsets with a gap", sent(raw_batch(one + record(2, b"b"), 2))[0]
    yield "produce no time", sent(batch(b"a", time_ms=-1))[0]
    yield "produce in the year 3000", sent(batch(b"a", time_ms=32_503_680_000_000))[0]
    with Raw(kafka.address) as own:
        own.send("Produce", 8, **produce_fields("unknown", batch(b"a"), acks=0))
        yield "a failure with acks=0 closes", own.is_closed()


def _idempotence(kafka):
    def new_producer():
        wanted = {"transactional_id": None, "transaction_timeout_ms": 1000}
        return wait_until(lambda: (it := kafka.call("InitProducerId", 1, **wanted)).error_code == 0 and it).producer_id

    def sent(epoch, sequence, *values, who=None, topic="once"):
        it = kafka.produce(topic, batch(*values or [b"a"], producer=(who or producer, epoch, sequence)))
        return [it.error_code, it.base_offset]

    _made(kafka, "once")
    _, producer = new_producer(), new_producer()
    yield "first batch", sent(0, 0, b"a", b"b")
    yield "next batch", sent(0, 2)
    yield "repeat", sent(0, 0, b"a", b"b")
    yield "gap", sent(0, 5)
    yield "overlap", sent(0, 1, b"b", b"c")
    yield (
        "sequence of a rejected batch",
        [
            kafka.produce("once", raw_batch(record(0, b"a"), 2, producer=(producer, 0, 3))).error_code,
            sent(0, 3),
        ],
    )
    yield "repeat of the fifth from last", [sent(0, n) for n in (4, 5, 6, 7, 3)]
    yield "repeat from long ago", [sent(0, n) for n in (8, 9, 10, 11, 2)]
    yield "new epoch, not from 0", sent(1, 12)
    yield "new epoch", sent(1, 0)
    yield "old epoch", sent(0, 12)
    other = new_producer()
    yield "unknown producer, not from 0", sent(0, 2**31 - 1, who=other)
    yield "unknown producer, not from 0, again", sent(0, 2**31 - 1, who=other)
    yield "sequence wraps", sent(0, 0, who=other)
    elsewhere = {"who": new_producer(), "topic": _made(kafka, "empty")}
    sent(0, 7, **elsewhere)
    yield "unknown producer, not from 0, in an empty log, again", sent(0, 7, **elsewhere)
    yield "find a transaction's coordinator", kafka.call("FindCoordinator", 2, key="t", key_type=1).error_code == 53


def _fetching(kafka):
    def fetched(offset, topic="read", **options):
        it = kafka.fetch(topic, offset, **options)
        return [it.error_code, it.high_watermark, it.last_stable_offset, it.log_start_offset, records_of(it.records)]

    _made(kafka, "read", 2)
    for partition, values in ((0, (b"a", b"b")), (0, (b"c",)), (1, (b"z",))):
        kafka.produce("read", batch(*values, codec="gzip"), partition=partition)
    yield "fetch", fetched(0)
    yield "fetch in version 4", fetched(0, version=4)
    yield "fetch from within a batch", fetched(1)
    yield "fetch committed only", fetched(2, isolation_level=1)
    yield "fetch one byte", fetched(0, partition_max_bytes=1)
    yield "fetch no bytes in all", fetched(0, max_bytes=0)
    yield "fetch at the end", fetched(3)
    yield "fetch at the end, waiting", fetched(3, max_wait_ms=50, min_bytes=1)
    yield "fetch less than the least", fetched(2, max_wait_ms=50, min_bytes=10_000)
    yield "fetch past the end", fetched(4)
    yield "fetch before the start", fetched(-1)
    yield "fetch an unknown topic", fetched(0, "unknown")
    yield "fetch an unknown partition", fetched(0, partition=2)
    both = kafka.call("Fetch", 11, **fetch_fields("read", [(1, 0), (0, 0)], max_bytes=1)).responses[0].partitions
    yield (
        "fetch two with room for one",
        [[it.partition_index, it.high_watermark, records_of(it.records)] for it in both],
    )
    unknown_session = fetch_fields("read", [(0, 0)], session_id=7, session_epoch=1)
    yield "fetch in an unknown session", kafka.call("Fetch", 11, **unknown_session).error_code
    with Raw(kafka.address) as own:
        wait = own.send("Fetch", 11, **fetch_fields("read", [(0, 3)], max_wait_ms=50_000, min_bytes=1))
        kafka.produce("read", batch(b"d"))
        yield "fetch what is written meanwhile", records_of(wait().responses[0].partitions[0].records)


def _seeking(kafka):
    def found(time_ms, topic="timed", partition=0):
        it = kafka.offset(topic, time_ms, partition)
        return [it.error_code, it.offset, it.timestamp]

    _made(kafka, "timed")
    yield "offsets of an empty log", [found(-2), found(-1), found(0)]
    stamped = b"".join(record(n, b"a", delta_ms=delta) for n, delta in enumerate((-30, -10, -20, 0)))
    kafka.produce("timed", raw_batch(stamped, 4, codec="lz4"))
    yield "earliest and latest", [found(-2), found(-1)]
    yield "offsets by time", [found(TIME_MS + delta) for delta in (-99, -30, -25, -10, -5, 0, 1)]
    yield "offset of a newer kind", found(-3)
    yield "offset in an unknown topic", found(-1, "unknown")
    yield "offset in an unknown partition", found(-1, partition=1)


def _commit(kafka, group, offset, note="", topic="kept", partition=0, member="", generation=-1):
    position = {"partition_index": partition, "committed_offset": offset, "committed_metadata": note}
    who = {"group_id": group, "member_id": member, "generation_id_or_member_epoch": generation}
    response = kafka.call("OffsetCommit", 7, topics=[{"name": topic, "partitions": [position]}], **who)
    return response.topics[0].partitions[0].error_code


def _committing(kafka):
    def saved(group, topic="kept"):
        wanted = topic and [{"name": topic, "partition_indexes": [0, 1]}]
        it = kafka.call("OffsetFetch", 5, group_id=group, topics=wanted)
        rows = [
            [t.name, p.partition_index, p.committed_offset, p.metadata, p.error_code]
            for t in it.topics
            for p in t.partitions
        ]
        return [it.error_code, rows]

    def deleted(group):
        return kafka.call("DeleteGroups", 1, groups_names=[group]).results[0].error_code

    _made(kafka, "kept", 2)
    wait_until(lambda: kafka.call("FindCoordinator", 2, key="g", key_type=0).error_code == 0 and saved("g")[0] == 0)
    yield "offsets of an unknown group", saved("g")
    yield "commit", [_commit(kafka, "g", 5, "né"), saved("g")]
    yield "commit backwards", [_commit(kafka, "g", 2, None), saved("g", None)]
    yield "commit to an unknown topic", _commit(kafka, "g", 1, topic="unknown")
    yield "commit to an unknown partition", _commit(kafka, "g", 1, partition=2)
    yield "commit a long note", _commit(kafka, "g", 1, "x" * 5000)
    yield "commit a negative offset", _commit(kafka, "g", -5)
    yield "commit as an unknown member", _commit(kafka, "g", 1, member="who", generation=1)
    yield "commit to a group with no name", _commit(kafka, "", 1)
    yield "offsets in an unknown topic", saved("g", "unknown")
    yield "list groups", [[it.group_id, it.protocol_type] for it in kafka.call("ListGroups", 2).groups if it.group_id]
    yield "delete a group", [deleted("g"), deleted("g"), saved("g", None)]


def _joining(kafka):
    def join(client, member="", version=5, protocol="range", **more):
        wanted = {"group_id": "j", "session_timeout_ms": 60_000, "rebalance_timeout_ms": 60_000, "member_id": member}
        offers = [{"name": protocol, "metadata": b"m"}]
        return client.send("JoinGroup", version, **wanted | {"protocol_type": "t", "protocols": offers} | more)

    def told(it):
        return [it.error_code, it.generation_id, it.protocol_name, it.leader == it.member_id, len(it.members)]

    def sync(client, member, generation, shares=()):
        given = [{"member_id": who, "assignment": data} for who, data in shares]
        it = client.call("SyncGroup", 3, group_id="j", generation_id=generation, member_id=member, assignments=given)
        return [it.error_code, bytes(it.assignment).decode()]

    def beat(member, generation):
        return kafka.call("Heartbeat", 3, group_id="j", generation_id=generation, member_id=member).error_code

    def described(group="j"):
        [it] = kafka.call("DescribeGroups", 4, groups=[group]).groups
        shares = sorted(bytes(member.member_assignment).decode() for member in it.members)
        return [it.error_code, it.group_state, it.protocol_type, it.protocol_data, shares]

    def leave(member):
        return kafka.call("LeaveGroup", 2, group_id="j", member_id=member).error_code

    yield "describe an unknown group", described("unknown")
    yield "heartbeat to an unknown group", beat("who", 1)
    yield "join a group with no name", join(kafka, group_id="")().error_code
    yield "join with no session", join(kafka, session_timeout_ms=1)().error_code
    yield "join with a session of a second", join(kafka, group_id="brief", session_timeout_ms=1000)().error_code
    yield "join with no protocols", join(kafka, protocols=[])().error_code
    yield "join under an unknown id", join(kafka, "who")().error_code
    yield "join as a static member", join(kafka, group_id="static", group_instance_id="i")().error_code
    yield "join without an id", (asked := join(kafka)()).error_code
    yield "join", told(join(kafka, first := asked.member_id)())
    yield "commit before the sync", _commit(kafka, "j", 1, member=first, generation=1)
    yield "sync of another generation", sync(kafka, first, 2)
    yield "sync", sync(kafka, first, 1, [(first, b"all")])
    yield "describe a group", described()
    yield "heartbeats", [beat(first, 1), beat(first, 2), beat("who", 1)]
    yield "commits of a member", [_commit(kafka, "j", 1, member=first, generation=n) for n in (1, 2)]
    yield "commit from outside a live group", _commit(kafka, "j", 1)
    yield "delete a live group", kafka.call("DeleteGroups", 1, groups_names=["j"]).results[0].error_code
    with Raw(kafka.address) as other:
        yield "join with another protocol", join(other, version=3, protocol="other")().error_code
        joining = join(other, version=3)
        wait_until(lambda: beat(first, 1) == 27)
        yield "describe a group that is joining", described()
        yield "commit while it is joining", _commit(kafka, "j", 2, member=first, generation=1)
        yield "sync while it is joining", sync(kafka, first, 1)
        yield "join of two", [told(join(kafka, first)()), told(joined := joining())]
        second = joined.member_id
        yield "sync of two", [sync(kafka, first, 2, [(first, b"a"), (second, b"b")]), sync(other, second, 2)]
        yield "a follower joins again", [told(join(other, second)()), beat(first, 2)]
    yield "leave", [leave(second), beat(first, 2)]
    yield "leave again", leave(second)
    yield "join after leaving", join(kafka, second)().error_code
    yield "the last leaves", [leave(first), wait_until(lambda: described()[1] == "Empty"), described()]


def _framing(kafka):
    def closes(data):
        with Raw(kafka.address) as own:
            own.socket.sendall(data)
            return own.is_closed()

    with Raw(kafka.address) as own:
        own.socket.sendall(framed(header(18, 99) + b"\0"))
        it = own.receive("ApiVersions", 0)
        yield "too new an ApiVersions", [it.error_code, 18 in [api.api_key for api in it.api_keys]]
        yield "and then an older one", own.call("ApiVersions", 0).error_code
    yield "an unknown request closes", closes(framed(header(9999, 0)))
    yield "too new a version closes", closes(framed(header(3, 99)))
    yield "a cut request closes", closes(framed(frame("Metadata", 8, topics=[{"name": "abc"}])[4:-5]))
    yield "a negative length closes", closes(b"\xff\xff\xff\xff")
    with Raw(kafka.address) as own:
        try:
            yield "produce in version 2", own.produce("written", batch(b"a"), version=2).error_code
        except Closed:
            yield "produce in version 2", "closed"
