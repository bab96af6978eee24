// The steps for kafkajs. It reads a step's name from each line, and prints its result as JSON.
const readline = require("node:readline");
const { Kafka, logLevel, ConfigResourceTypes } = require("kafkajs");

const client = (retry) => new Kafka({ brokers: [process.argv[2]], logLevel: logLevel.NOTHING, retry });
const resource = { type: ConfigResourceTypes.TOPIC, name: "t" };
// After a failure its consumer joins as a new member, and waits for the session of the old one to end.
const brisk = { maxWaitTimeInMs: 200, sessionTimeout: 3000, heartbeatInterval: 300 };

async function using(connection, work) {
  try {
    await connection.connect();
    return await work(connection);
  } finally {
    await connection.disconnect();
  }
}

const admin = (work) => () => using(client({ retries: 2, initialRetryTime: 50 }).admin(), work);
const change = (work) => admin((it) => work(it).then((made) => (made === false ? made : null)));
const offsetIn = (topics) => Number(topics[0]?.partitions[0]?.offset ?? -1);

async function consume(consumer) {
  const offsets = new Set(); // it handles records again if it joins again before it has committed
  const subscribe = () => consumer.subscribe({ topic: "t" });
  await subscribe().catch(subscribe).catch(subscribe); // it asks for its first metadata only once
  await new Promise((resolve, reject) => {
    const eachMessage = async ({ message }) => offsets.add(Number(message.offset)).size === 16 && resolve();
    consumer.on(consumer.events.CRASH, ({ payload }) => payload.restart || reject(payload.error));
    consumer.run({ autoCommit: false, eachMessage }).catch(reject);
  });
  await consumer.commitOffsets([{ topic: "t", partition: 0, offset: "21" }]);
  return [...offsets];
}

const steps = {
  produce: () => using(client().producer(), (it) => it.send({ topic: "t", messages: [{ value: "20" }] })),
  consume: () => using(client().consumer({ groupId: "g", ...brisk }), consume),
  offset: admin(async (it) => offsetIn(await it.fetchOffsets({ groupId: "g", topics: ["t"] }))),
  offsets: admin(async (it) => offsetIn(await it.fetchOffsets({ groupId: "g" }))),
  end: admin(async (it) => Number((await it.fetchTopicOffsets("t"))[0]?.high)),
  topics: admin((it) => it.listTopics()),
  groups: admin(async (it) => (await it.listGroups()).groups.map((group) => group.groupId)),
  state: admin(async (it) => (await it.describeGroups(["g"])).groups[0]?.state.toLowerCase()),
  retention: admin(async (it) => {
    const { resources } = await it.describeConfigs({ resources: [{ ...resource, configNames: ["retention.ms"] }] });
    return resources[0]?.configEntries[0]?.configValue;
  }),
  commit: change((it) => it.setOffsets({ groupId: "g", topic: "t", partitions: [{ partition: 0, offset: "7" }] })),
  alter: change((it) =>
    it.alterConfigs({ resources: [{ ...resource, configEntries: [{ name: "retention.ms", value: "9000000" }] }] }),
  ),
  grow: change((it) => it.createPartitions({ topicPartitions: [{ topic: "t", count: 2 }] })),
  create: change((it) => it.createTopics({ topics: [{ topic: "u" }] })),
  delete_group: change((it) => it.deleteGroups(["g"])),
  delete_topic: change((it) => it.deleteTopics({ topics: ["t"] })),
  reset_to_earliest: change((it) => it.resetOffsets({ groupId: "g", topic: "t", earliest: true })),
  reset_to_latest: change((it) => it.resetOffsets({ groupId: "g", topic: "t" })),
};

(async () => {
  for await (const step of readline.createInterface({ input: process.stdin })) {
    const outcome = await steps[step]().then(
      (result) => ({ result: result ?? null }),
      (error) => ({ error: String(error) }),
    );
    console.log(JSON.stringify(outcome));
  }
})();
