// The steps for Java's client. It reads a step's name from each line, and prints its result as JSON.

import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.*;

public class Steps {
    static final TopicPartition FIRST = new TopicPartition("t", 0);
    static final ConfigResource TOPIC = new ConfigResource(ConfigResource.Type.TOPIC, "t");

    public static void main(String[] arguments) {
        for (var lines = new Scanner(System.in); lines.hasNextLine(); ) {
            try {
                System.out.println("{\"result\": " + json(take(lines.nextLine(), arguments[0])) + "}");
            } catch (Exception error) {
                System.out.println("{\"error\": " + json(error.toString()) + "}");
            }
        }
    }

    static String json(Object value) {
        if (value instanceof Collection<?> items) return items.stream().map(Steps::json).toList().toString();
        return value instanceof String text ? '"' + text.replaceAll("[^\\w .:-]", " ") + '"' : String.valueOf(value);
    }

    static Object take(String step, String address) throws Exception {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", address));
        if (step.equals("produce")) {
            try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
                return producer.send(new ProducerRecord<>("t", "20")).get().offset();
            }
        }
        if (step.equals("consume")) {
            settings.putAll(Map.of("group.id", "g", "enable.auto.commit", false));
            try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
                var offsets = new ArrayList<Long>();
                consumer.subscribe(List.of("t"));
                while (offsets.size() < 16) consumer.poll(Duration.ofSeconds(1)).forEach(it -> offsets.add(it.offset()));
                consumer.commitSync();
                return offsets;
            }
        }
        settings.putAll(Map.of("request.timeout.ms", 3000, "default.api.timeout.ms", 3000));
        try (var admin = Admin.create(settings)) {
            return administer(step, admin);
        }
    }

    static Object administer(String step, Admin admin) throws Exception {
        var group = List.of("g");
        return switch (step) {
            case "offset", "offsets" -> {
                var wanted = new ListConsumerGroupOffsetsSpec().topicPartitions(step.equals("offset") ? List.of(FIRST) : null);
                var found = admin.listConsumerGroupOffsets(Map.of("g", wanted)).all().get().get("g").get(FIRST);
                yield found == null ? null : found.offset();
            }
            case "end" -> admin.listOffsets(Map.of(FIRST, OffsetSpec.latest())).all().get().get(FIRST).offset();
            case "topics" -> admin.listTopics().names().get();
            case "groups" -> admin.listConsumerGroups().all().get().stream().map(it -> it.groupId()).toList();
            case "state" -> admin.describeConsumerGroups(group).all().get().get("g").state().toString().toLowerCase();
            case "retention" -> {
                var entry = admin.describeConfigs(List.of(TOPIC)).all().get().get(TOPIC).get("retention.ms");
                yield entry == null ? null : entry.value();
            }
            case "commit" -> admin.alterConsumerGroupOffsets("g", Map.of(FIRST, new OffsetAndMetadata(7))).all().get();
            case "alter" -> {
                var change = new AlterConfigOp(new ConfigEntry("retention.ms", "9000000"), AlterConfigOp.OpType.SET);
                yield admin.incrementalAlterConfigs(Map.of(TOPIC, List.of(change))).all().get();
            }
            case "grow" -> admin.createPartitions(Map.of("t", NewPartitions.increaseTo(2))).all().get();
            case "create" -> admin.createTopics(List.of(new NewTopic("u", 1, (short) 1))).all().get();
            case "delete_group" -> admin.deleteConsumerGroups(group).all().get();
            case "delete_topic" -> admin.deleteTopics(List.of("t")).all().get();
            default -> throw new IllegalArgumentException(step);
        };
    }
}
