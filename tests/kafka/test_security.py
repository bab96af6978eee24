"""SASL PLAIN over TLS, at three brokers and at a gateway: who is let in, and what those who are not are told."""

import pytest
import trustme

from quorumlog import Client
from quorumlog.tools.local_cluster import ProcessCluster, free_ports
from tests.processes.support import MAX_WAIT_S, check_logs, started, values, wait_until
from tests.protocol.kafka_batches import batch
from tests.security.keys import SECRETS, TOKENS, WRONG, Keys

from .raw import Raw, frame

pytestmark = pytest.mark.thorough


class SecureCluster(ProcessCluster):
    """Only broker 1 has a listener, and broker 2 leads, so every record is forwarded."""

    def __init__(self, keys):
        self.listener = f"127.0.0.1:{free_ports(1)[0]}"
        self.keys = keys
        own = {1: {"kafka": self.listener}, 2: {"priority": 1}, 3: {}}
        super().__init__(3, settings=lambda n: keys.tls | {"token_file": keys.tokens} | own[n])

    def _probe_client(self, address, timeout_s):
        return Client(address, timeout=timeout_s, token=TOKENS["root"], tls=self.keys.ca)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with SecureCluster(Keys(tmp_path_factory.mktemp("keys"), ["127.0.0.1"])) as cluster:
        with cluster._probe_client(cluster.address, MAX_WAIT_S) as cluster.root:
            for topic in ("orders", "payroll"):
                cluster.root.create_topic(topic)
            wait_until(lambda: cluster.leader("orders") == 2)
            yield cluster
        check_logs(cluster)
        assert not [secret for secret in SECRETS if secret in cluster.log_file(1).read_text()]


@pytest.fixture(scope="module", params=["broker", "gateway"])
def listener(request, secure):
    if request.param == "broker":
        yield secure.listener
        return
    native, kafka = (f"127.0.0.1:{port}" for port in free_ports(2))
    tls = [f"--{name.replace('_', '-')}={file}" for name, file in secure.keys.tls.items()]
    with started("gateway", "--listen", native, "--kafka", kafka, "--server", secure.address, *tls) as gateway:
        assert any(b"ask for tokens" in line for line in gateway.stderr)
        yield kafka


@pytest.fixture
def settings(secure, listener):
    def for_token(token, ca=secure.keys.ca):
        sasl = {"sasl.mechanism": "PLAIN", "sasl.username": "any", "sasl.password": TOKENS.get(token, token)}
        return sasl | {"bootstrap.servers": listener, "security.protocol": "SASL_SSL", "ssl.ca.location": str(ca)}

    return for_token


def first_error(settings):
    from confluent_kafka import Producer

    errors = []
    producer = Producer(settings | {"error_cb": errors.append, "log_level": 0})
    return wait_until(lambda: producer.poll(0.1) is not None and errors)[0]


def delivery_error(settings, topic, value):
    from confluent_kafka import Producer

    outcomes = []
    with Producer(settings | {"enable.idempotence": True}) as producer:
        producer.produce(topic, value, on_delivery=lambda error, _: outcomes.append(error))
        producer.flush(MAX_WAIT_S)
    return outcomes[0]


def test_token_gives_its_rights_and_no_others(secure, listener, settings):
    from confluent_kafka import Consumer
    from confluent_kafka.admin import AdminClient, NewTopic

    assert delivery_error(settings("writer"), "orders", listener) is None
    for token, topic in (("reader", "orders"), ("writer", "payroll")):
        assert delivery_error(settings(token), topic, "forbidden").name() == "TOPIC_AUTHORIZATION_FAILED"
    assert values(secure.root, "payroll") == [] and b"forbidden" not in values(secure.root, "orders")
    with Consumer(settings("reader") | {"group.id": f"billing {listener}", "auto.offset.reset": "earliest"}) as member:
        member.subscribe(["orders"])
        assert member.poll(MAX_WAIT_S).value() == values(secure.root, "orders")[0]
    with Consumer(settings("reader") | {"group.id": "other", "log_level": 0}) as member:
        member.subscribe(["orders"])
        assert member.poll(MAX_WAIT_S).error().name() == "GROUP_AUTHORIZATION_FAILED"
    admin = AdminClient(settings("writer"))
    assert list(admin.list_topics(timeout=MAX_WAIT_S).topics) == ["orders"]
    refusal = admin.create_topics([NewTopic("new.one")])["new.one"].exception()
    assert "token writer has no admin right on topic new.one" in str(refusal)


def test_refused_write_says_why(secure, listener):
    with Raw(listener) as kafka:
        kafka.secure(secure.keys.ca)
        assert kafka.call("SaslHandshake", 1, mechanism="PLAIN").error_code == 0
        assert kafka.call("SaslAuthenticate", 1, auth_bytes=f"\0any\0{TOKENS['reader']}".encode()).error_code == 0
        refused = kafka.produce("orders", batch(b"forbidden"))
    assert refused.error_code == 29 and "token reader has no write right on topic orders" in refused.error_message


@pytest.mark.parametrize(("token", "code"), [("writer", 29), ("root", 0)])
def test_change_that_is_only_validated_needs_the_admin_right(secure, listener, token, code):
    grown = [{"name": "orders", "count": 2, "assignments": None}]
    setting = [{"resource_type": 2, "resource_name": "orders", "configs": [{"name": "retention.ms", "value": "9"}]}]
    before = secure.root.topics()
    with Raw(listener) as kafka:
        kafka.secure(secure.keys.ca)
        kafka.call("SaslHandshake", 1, mechanism="PLAIN")
        kafka.call("SaslAuthenticate", 1, auth_bytes=f"\0any\0{TOKENS[token]}".encode())
        answers = [
            kafka.create("new.one", validate_only=True),
            *kafka.call("CreatePartitions", 1, topics=grown, validate_only=True).results,
            *kafka.call("AlterConfigs", 1, resources=setting, validate_only=True).responses,
            *kafka.call("IncrementalAlterConfigs", 0, resources=setting, validate_only=True).responses,
        ]
    assert [it.error_code for it in answers] == [code] * 4
    assert secure.root.topics() == before


def test_wrong_token_is_told_so(settings):
    assert "the token is not in the brokers' token file" in first_error(settings(WRONG)).str()


def test_client_refuses_a_certificate_that_it_does_not_trust(settings, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    assert "certificate verify failed" in first_error(settings("root", tmp_path / "other.pem")).str()


def test_client_without_tls_or_a_token_is_closed_and_the_log_says_why(secure):
    with Raw(secure.listener) as kafka:
        kafka.socket.sendall(frame("Metadata", 8, topics=None))
        assert kafka.is_closed()
    with Raw(secure.listener) as kafka:
        kafka.secure(secure.keys.ca)
        kafka.send("Metadata", 8, topics=None)
        assert kafka.is_closed()
    log = secure.log_file(1).read_text()
    assert "set security.protocol to SASL_SSL" in log and "use SASL PLAIN, with the token as the password" in log
