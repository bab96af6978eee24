"""TLS, and brokers' proofs to each other."""

from datetime import UTC, datetime

import pytest
import trio
import trustme
from msgspec.msgpack import Decoder
from msgspec.structs import replace

from quorumlog import Unavailable
from quorumlog.broker.peers import proof
from quorumlog.broker.peers.wire import Introduction, PeerHello
from quorumlog.config.credentials import Credentials
from quorumlog.config.tokens import parse_keyring
from quorumlog.gateway.native.greeting import IncomingConnection
from quorumlog.net.framing import encode_frame
from quorumlog.net.handshake import GREETINGS, ClientHello, Refused, greet, read_handshake_frame
from quorumlog.partitions.storage.metastore import Peer
from quorumlog.protocol.limits import MIB
from tests.simulation.cluster import simulated
from tests.simulation.network import Port, address_of
from tests.simulation.process import Process

from .keys import PEER_SECRET, TOKENS, Keys, token_file
from .rig import GATEWAY, HOSTS, credentials_of

OTHER_SECRET = "other-1f6d2c80b94e7a35"


async def refusal_of(connect, hello, via=1):
    with trio.fail_after(1), pytest.raises(Refused) as refusal:
        await greet(connect, address_of(via), hello, GREETINGS)
    assert not refusal.value.passing
    return str(refusal.value)


def hellos_of_brokers(cluster):
    cluster_id = cluster[1].node.welcome.cluster_id
    link = PeerHello(cluster_id, 2, "0" * 32, str(address_of(2)), 1, None)
    return [
        link,
        Introduction(Peer(4, "d" * 32, "broker4:7460", 0), 1, [1, 2, 3]),
        ClientHello(cluster_id, forwarding=True, token=TOKENS["root"]),
    ]


@simulated()
async def test_client_cannot_pose_as_a_broker(cluster, rig, tmp_path):
    guessing, foreign = credentials_of(rig.keys), Keys(tmp_path / "foreign", HOSTS)
    guessing.keyring.peer_secrets = [TOKENS["root"].encode()]
    foreign.trust(foreign.authority, rig.keys.authority)
    uncertified = credentials_of(rig.keys)
    uncertified.identity.peer = uncertified.trust
    posers = {
        "has shown no certificate": [rig.dependencies(cluster, "poser").connect, rig.dialler(cluster, uncertified)],
        "has not proved to be one": [rig.dialler(cluster, credentials_of(rig.keys, token_file=None))],
        "the peer secrets differ": [rig.dialler(cluster, guessing)],
        "does not trust this side's certificate": [rig.dialler(cluster, credentials_of(foreign))],
    }
    for hello in hellos_of_brokers(cluster):
        for reason, ways in posers.items():
            for connect in ways:
                assert reason in await refusal_of(connect, hello)
    forwarder = hellos_of_brokers(cluster)[-1]
    assert await greet(rig.dialler(cluster, credentials_of(rig.keys)), address_of(1), forwarder, GREETINGS)
    await rig.start_gateway(cluster)
    for hello in hellos_of_brokers(cluster):
        assert "gateway" in await refusal_of(rig.dependencies(cluster, "poser").connect, hello, GATEWAY)


@pytest.mark.parametrize("trick", ["echo", "relay"])
@pytest.mark.thorough
@simulated()
async def test_broker_does_not_trust_a_listener_that_only_has_a_good_certificate(cluster, rig, trick):
    rig.keys.issue(rig.keys.authority)
    port, identity = Port(cluster.network, GATEWAY, Process()), credentials_of(rig.keys).identity
    port.listen()

    async def pose():
        await (incoming := IncomingConnection(await port.accept())).secure(identity.native)
        challenge, onward = await incoming.read_hello(Decoder(proof.Challenge)), None
        if trick == "relay":
            connect = rig.dependencies(cluster, "poser").connect
            onward, frames, challenge = await greet(connect, address_of(1), challenge, Decoder(proof.Challenge))
        await incoming.stream.send(encode_frame(challenge))
        answer = await read_handshake_frame(incoming.stream, incoming.frames, Decoder(proof.Proof))
        if onward:
            await onward.send(encode_frame(answer))
            answer = await read_handshake_frame(onward, frames, Decoder())
        await incoming.stream.send(encode_frame(answer))

    cluster.tasks.start_soon(pose)
    reason = await refusal_of(rig.dialler(cluster, rig.credentials[2]), ClientHello(forwarding=True), GATEWAY)
    assert {"echo": "has not proved to be a broker", "relay": "the peer secrets differ"}[trick] in reason


@simulated()
async def test_mismatch_of_tls_is_refused_at_once_with_the_reason(cluster, rig, tmp_path):
    await rig.start_gateway(cluster)
    foreign = Keys(tmp_path / "foreign", HOSTS)
    cluster[2].kill()

    async def check(reason, **options):
        async with rig.client(cluster, "root", **options) as client:
            with trio.fail_after(1), pytest.raises(Unavailable, match=reason):
                await client.topics()

    for via in (None, GATEWAY):
        await check("speaks only TLS", via=via, ca=None)
        await check("certificate is not trusted", via=via, ca=foreign.ca)
    rig.keys.issue(rig.keys.authority, not_after=datetime(2020, 1, 1, tzinfo=UTC))
    rig.credentials[1].identity = credentials_of(rig.keys).identity
    await check("certificate has expired", via=1)
    rig.credentials[1].identity = credentials_of(Keys(tmp_path, ["elsewhere"])).identity
    await check("not valid for 'broker1'", via=1)
    rig.credentials[1].identity = None
    await check("does not speak TLS", via=1)


@simulated()
async def test_broker_without_tls_is_told_of_its_own_flags(cluster, rig):
    for hello in hellos_of_brokers(cluster):
        assert "a broker --tls-cert and --tls-key" in await refusal_of(rig.dialler(cluster, Credentials()), hello)


@pytest.mark.thorough
@simulated()
async def test_nothing_crosses_the_network_in_the_clear(cluster, rig):
    value = cluster.random_for("value").randbytes(MIB)
    async with rig.client(cluster, "root", via=await rig.entrance(cluster, "gateway")) as client:
        await client.append("orders", value)
        assert [record.value async for record in client.read("orders", start=1)] == [value]
    sent = b"".join(data for stream in cluster.network.streams for _, data in stream.sent)
    assert len(sent) > 4 * MIB
    assert not [word for word in (b"QLOG", b"orders", TOKENS["root"].encode(), value[:16]) if word in sent]


@pytest.mark.thorough
@simulated()
async def test_authority_and_peer_secret_are_replaced_while_brokers_keep_linking_up(cluster, rig):
    keys, new = rig.keys, trustme.CA()
    steps = [
        lambda: (keys.trust(keys.authority, new), keys.tokens.write_text(token_file(peer_secret=both))),
        lambda: keys.issue(new),
        lambda: (keys.trust(new), keys.tokens.write_text(token_file(peer_secret=OTHER_SECRET))),
    ]
    both, before = [PEER_SECRET, OTHER_SECRET], credentials_of(keys)
    hello = ClientHello(forwarding=True)
    for step in steps:
        step()
        for broker in cluster.brokers:
            rig.reload(broker)
            for source, target in ((broker, broker % 3 + 1), (broker % 3 + 1, broker)):
                await greet(rig.dialler(cluster, rig.credentials[source]), address_of(target), hello, GREETINGS)
    assert "not trusted" in await refusal_of(rig.dialler(cluster, before), hello)
    before.identity = rig.credentials[1].identity
    assert "secrets differ" in await refusal_of(rig.dialler(cluster, before), hello)


@simulated()
async def test_cluster_without_tokens_refuses_an_exposed_gateway_and_a_broker_with_tokens(cluster):
    port = Port(cluster.network, "stranger", Process())
    assert "has no --token-file" in await refusal_of(port.connect, replace(ClientHello(), exposed=True))
    network = proof.PeerNetwork(port, Credentials(parse_keyring(token_file())))
    assert "has no peer secret" in await refusal_of(network.connect, ClientHello(forwarding=True))
