from contextlib import suppress

import pytest
import trio

from quorumlog import AsyncClient, OutcomeUnknown, TopicExists, TopicNotFound, Unavailable
from quorumlog.client.internal import send_request
from quorumlog.net.handshake import Unwelcome
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.replies import Code, Done
from quorumlog.protocol.requests import Append, CreateTopic, Fetch, ListTopics, Locate, MoveReplicas, Positions

from .fake_cluster import lose_answer, refuse
from .virtual import begin, settle, virtual

ALL = "broker1:7460,broker2:7460,broker3:7460"


@virtual
async def test_silent_or_dead_seeds_do_not_hold_up_the_next(cluster):
    cluster.paused, cluster.down = {1}, {2}
    async with cluster.client(ALL) as log:
        await log.topics()
    assert trio.current_time() == pytest.approx(0.1)


@virtual
async def test_unreachable_cluster_is_unavailable_and_names_each_address(cluster):
    cluster.down, cluster.unreachable = {1}, {2}
    async with cluster.client("broker1:7460,broker2:7460", timeout=8) as log:
        for call in (log.topics, lambda: log.append("t", b"a"), lambda: log.create_topic("u")):
            with pytest.raises(Unavailable, match=r"broker1:7460 \(connection refused\), broker2:7460 \(no answer\)"):
                await call()
    assert trio.current_time() == 24


@virtual
async def test_cluster_that_is_not_yet_founded_is_waited_for(cluster, log):
    cluster.unwelcome = Unwelcome("not founded yet", passing=True)
    async with trio.open_nursery() as nursery:
        call = await begin(nursery, log.topics())
        await trio.sleep(3)
        cluster.unwelcome = None
    assert [topic.name for topic in call.outcome] == ["t"]


@virtual
async def test_another_cluster_at_the_same_address_is_refused_without_waiting(cluster, log):
    await log.append("t", b"a")
    cluster.id = "d" * 32
    cluster.disconnect()
    await settle()
    with pytest.raises(Unavailable, match="another cluster"):
        await log.append("t", b"b")
    assert trio.current_time() < 1
    assert cluster.values() == [b"a"]


@virtual
async def test_appends_go_straight_to_the_leader_and_follow_it(cluster, log):
    for leader in (2, 3):
        cluster.leader = leader
        for _ in range(4):
            await log.append("t", b"a")
            await trio.sleep(0.6)
        assert cluster.seen(Append)[-1].broker == leader


@virtual
async def test_unreachable_leader_is_served_through_another_broker_without_delay(cluster, log):
    cluster.leader, cluster.unreachable = 2, {2}
    for _ in range(3):
        await log.append("t", b"a")
    assert trio.current_time() == 0
    assert {asked.broker for asked in cluster.seen(Append)} == {1}


@virtual
async def test_append_lands_soon_after_an_election_though_the_only_seed_died(cluster, log):
    await log.append("t", b"a")
    cluster.kill(1)
    cluster.scripts[Append] = refuse(Code.UNAVAILABLE)
    async with trio.open_nursery() as nursery:
        await begin(nursery, log.append("t", b"b"))
        await trio.sleep(2)
        cluster.leader = 3
        del cluster.scripts[Append]
    assert trio.current_time() <= 2.1
    assert cluster.values() == [b"a", b"b"]


@virtual
async def test_paused_leader_is_left_after_its_silence(cluster):
    cluster.silence_ms = 2000
    async with cluster.client() as log:
        await log.append("t", b"a")
        cluster.paused, cluster.leader = {1}, 2
        await log.append("t", b"b")
    assert 2 <= trio.current_time() < 3


@pytest.mark.parametrize(("timeout_s", "cancel_after_s", "most_misses"), [(1, 9, 1), (30, 1, 4)])
@virtual
async def test_paused_broker_is_left_by_calls_that_give_up_within_its_silence(
    cluster, timeout_s, cancel_after_s, most_misses
):
    cluster.silence_ms = 2000
    answers = []
    async with cluster.client(ALL, timeout=timeout_s) as log:
        await log.topics()
        cluster.paused = {1}
        for _ in range(10):
            await trio.sleep(1)
            with trio.move_on_after(cancel_after_s), suppress(Unavailable):
                answers.append(await log.topics())
    assert len(answers) >= 10 - most_misses


@virtual
async def test_broker_cut_off_from_the_others_is_left(cluster, log):
    for kind in (Append, ListTopics):
        cluster.scripts[kind] = lambda asked: asked.fail(Code.UNAVAILABLE) if asked.broker == 1 else asked.serve()
    await log.append("t", b"a")
    await log.topics()
    assert [asked.broker for asked in cluster.seen(Append | ListTopics)].count(1) == 1


@virtual
async def test_local_reads_stay_with_the_named_broker(cluster):
    async with cluster.client("broker3:7460", timeout=2) as log:
        await log.append("t", b"a")
        await settle()
        assert [record.value async for record in log.read("t", consistency="local")] == [b"a"]
        assert {asked.broker for asked in cluster.seen(Positions | Fetch)} == {3}
        cluster.kill(3)
        with pytest.raises(Unavailable, match=r"at broker3:7460 \(connection refused\);"):
            await log.positions("t", consistency="local")
        assert (await log.positions("t"))[0].end == 1


@virtual
async def test_topic_is_made_once_though_the_answer_is_lost(cluster, log):
    cluster.script(CreateTopic, lose_answer)
    topic = await log.create_topic("u", partitions=2, retention_ms=5, retention_bytes=0)
    settings = cluster.seen(CreateTopic)[0].request.settings
    assert (topic.partitions, settings.retention_ms, settings.retention_bytes) == (2, 5, None)
    with pytest.raises(TopicExists):
        await log.create_topic("u")
    assert await log.create_topic("u", exist_ok=True) == topic


@virtual
async def test_name_of_a_topic_that_is_being_deleted_is_waited_for(cluster, log):
    cluster.scripts[CreateTopic] = refuse(Code.TOPIC_EXISTS)
    with pytest.raises(Unavailable, match="still being deleted"):
        await log.create_topic("u", exist_ok=True)
    assert trio.current_time() <= 30
    cluster.script(CreateTopic, *[refuse(Code.TOPIC_EXISTS)] * 3)
    assert await log.create_topic("u", exist_ok=True) == cluster.topics["u"]


@virtual
async def test_topics_are_altered_listed_and_deleted(cluster, log):
    assert (await log.alter_topic("t", retention_ms=7)).retention_ms == 7
    assert (await log.status()).cluster_id == cluster.id
    await log.delete_topic("t")
    assert await log.topics() == []
    with pytest.raises(TopicNotFound):
        await log.delete_topic("t")


@virtual
async def test_unanswered_change_is_unknown_but_an_unanswered_question_is_not(cluster, log):
    cluster.hold(CreateTopic)
    cluster.hold(ListTopics)
    with pytest.raises(OutcomeUnknown):
        await log.create_topic("u")
    with pytest.raises(Unavailable):
        await log.topics()


@virtual
async def test_one_deadline_covers_every_step_of_a_call(cluster, log):
    held = cluster.hold(Locate)
    cluster.hold(Positions)
    async with trio.open_nursery() as nursery:
        call = await begin(nursery, log.positions("t"))
        await trio.sleep(20)
        cluster.release(Locate, held)
    assert isinstance(call.outcome, Unavailable) and trio.current_time() == 30


@virtual
async def test_transfer_returns_once_the_target_leads(cluster, log):
    with pytest.raises(OutcomeUnknown, match="preferred leader"):
        await log.transfer_leader("t", 0, to=2)
    async with trio.open_nursery() as nursery:
        await begin(nursery, log.transfer_leader("t", 0, to=2))
        await trio.sleep(5)
        cluster.leader = 2
    assert 35 <= trio.current_time() < 35.2


@virtual
async def test_raw_request_is_retried(cluster, log):
    cluster.script(MoveReplicas, refuse(Code.NOT_LEADER))
    assert await send_request(log, MoveReplicas(PartitionId(cluster.topics["t"].id, 0), [1, 2])) == Done()


@virtual
async def test_closing_answers_open_calls_and_leaves_no_connection(cluster):
    cluster.hold(Append)
    async with trio.open_nursery() as nursery:
        async with cluster.client() as log:
            call = await begin(nursery, log.append("t", b"a"))
        with pytest.raises(RuntimeError, match="closed"):
            await log.append("t", b"b")
    assert isinstance(call.outcome, OutcomeUnknown) and trio.current_time() == 0
    assert cluster.sessions == []


@virtual
async def test_client_must_be_entered(cluster):
    with pytest.raises(RuntimeError, match="async with"):
        await cluster.client().topics()


@pytest.mark.parametrize(
    ("servers", "timeout", "error"),
    [
        ("host", 1, ValueError),
        ("", 1, ValueError),
        (["host:1"], 1, TypeError),
        ("host:1", 0, ValueError),
        ("host:1", float("nan"), ValueError),
        ("host:1", None, TypeError),
    ],
)
def test_bad_settings_fail_at_once(servers, timeout, error):
    with pytest.raises(error):
        AsyncClient(servers, timeout=timeout)
