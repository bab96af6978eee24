"""`python -m tests.kafka.java_tools`: Kafka's own tools, with their default settings, against three of our brokers."""

from benchmarks.peers import java_command
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import check_logs, connect, saved_positions, validated_cluster, values

from .programs import output_of, peers

TOOLS = {
    "topics": "org.apache.kafka.tools.TopicCommand",
    "console-producer": "org.apache.kafka.tools.ConsoleProducer",
    "console-consumer": "org.apache.kafka.tools.consumer.ConsoleConsumer",
    "consumer-groups": "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
    "producer-perf-test": "org.apache.kafka.tools.ProducerPerformance",
}


def main():
    jars = peers().kafka_jars

    def tool(line, text=""):
        name, *arguments = line.split()
        print(f"$ kafka-{line}", flush=True)
        output = output_of(
            [*java_command(jars, TOOLS[name]), "--bootstrap-server", cluster.kafka_address, *arguments], text
        )
        print(output, flush=True)
        return output

    with ProcessCluster(3, kafka=True) as cluster, connect(cluster.address) as log:
        tool("topics --create --topic orders --partitions 2 --replication-factor 3 --config retention.ms=86400000")
        tool("topics --alter --topic orders --partitions 3")
        described = tool("topics --describe --topic orders")
        assert "PartitionCount: 3" in described and "retention.ms=86400000" in described
        lines = [f"key-{n}\tvalue-{n}" for n in range(10)]
        tool("console-producer --topic orders --reader-property parse.key=true", "\n".join(lines) + "\n")
        assert sorted(f"{it.key.decode()}\t{it.value.decode()}" for it in log.read("orders")) == lines
        log.append("orders", "native", key="key-x")
        consume = "console-consumer --topic orders --group billing --formatter-property print.key=true"
        assert sorted(tool(f"{consume} --from-beginning --max-messages 11").splitlines()) == [*lines, "key-x\tnative"]
        assert saved_positions(log, "billing") == [it.end for it in log.positions("orders")]
        assert tool("consumer-groups --list").split() == ["billing"]
        assert tool("consumer-groups --describe --group billing").count("orders") == 3
        tool("consumer-groups --reset-offsets --group billing --topic orders --to-earliest --execute")
        assert saved_positions(log, "billing") == [0, 0, 0]
        second = list(log.read("orders", partition=2))[1].value.decode()
        assert tool("console-consumer --topic orders --partition 2 --offset 1 --max-messages 1").split() == [second]
        tool("consumer-groups --delete --group billing")
        for codec in ("gzip", "snappy", "lz4", "zstd"):
            sizes = "--num-records 5000 --record-size 256 --throughput -1"
            tool(f"producer-perf-test --topic orders {sizes} --command-property compression.type={codec}")
        assert sum(len(it.value) == 256 for it in log.read("orders")) == 20_000
        tool("topics --delete --topic orders")
        assert log.topics() == log.groups() == []
        check_logs(cluster)
    with validated_cluster(1, kafka=True) as cluster, connect(cluster.address) as log:
        log.create_topic("checked")
        # Short records would share a batch, and so a rejection, whatever the batch's size.
        text = "".join(f"{word:200}\n" for word in ("error", "a", "error", "b", "skip", "c"))
        tool("console-producer --topic checked --batch-size 1 --command-property enable.idempotence=true", text)
        assert [it.strip() for it in values(log, "checked")] == [b"a", b"b", b"c"]
        tool("console-producer --topic checked --command-property enable.idempotence=true", "d\nskip\ne\n")
        assert values(log, "checked")[3:] == [b"d", b"e"]
    print("Every tool did what it should.")


if __name__ == "__main__":
    main()
