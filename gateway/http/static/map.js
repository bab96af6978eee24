// Each partition as a column, with a cell for each broker. Long topics wrap in strips.

import { $, compact, counted, element, number, show } from "./dom.js";
import { browse } from "./records.js";

const STRIP = 25; // partitions
const ROOMY = 8; // up to this many in a topic, cells are large enough to show their lag
const MAX_TOPICS = 60;
const MAX_PARTITIONS = 2000;
const ROLES = {
  leader: "leader",
  follower: "in sync",
  behind: "out of sync",
  learner: "learner",
  down: "not running",
  leaderless: "running",
};

let status = null;
let chosen = null;

const nameOf = ({ topic, partition }) => `${topic}/${partition}`;
const inTrouble = (it) => it.leader === null || it.in_sync.length < it.replicas.length;

export function showMap(latest) {
  status = latest;
  const filter = $("filter").value.trim().toLowerCase();
  const wanted = status.partitions.filter(
    (it) => it.topic.toLowerCase().includes(filter) && (!$("troubled").checked || inTrouble(it)),
  );
  const topics = [...Map.groupBy(wanted.slice(0, MAX_PARTITIONS), (it) => it.topic)].slice(0, MAX_TOPICS);
  const blocks = topics.map(([topic, partitions]) => topicBlock(topic, partitions));
  const left = wanted.length - topics.reduce((sum, [, partitions]) => sum + partitions.length, 0);
  if (left) blocks.push(element("p.quiet", `Filter to see the other ${counted(left, "partition")}.`));
  if (!wanted.length) {
    const none = status.partitions.length ? "No partition matches." : "No topics yet: try quorumlog topic create NAME.";
    blocks.push(element("p.quiet", none));
  }
  show($("map"), blocks);
  const partition = status.partitions.find((it) => nameOf(it) === chosen);
  show($("chosen"), partition ? [new Text(describe(partition).join(" · "))] : []);
}

function topicBlock(topic, partitions) {
  const roomy = partitions.length <= ROOMY;
  const strips = [];
  for (let first = 0; first < partitions.length; first += STRIP) {
    const columns = partitions.slice(first, first + STRIP).map((it, index) => column(it, roomy, index));
    const labels = [element("small"), ...status.brokers.map(({ id }) => element("i.cell", id))];
    strips.push(element("div.strip", [element("div.column.labels", labels), ...columns]));
  }
  const title = element("h3", [topic, " ", element("span.quiet", counted(partitions.length, "partition"))]);
  return element(roomy ? "div.topic.roomy" : "div.topic", [title, element("div.strips", strips)]);
}

function column(partition, roomy, index) {
  const cells = status.brokers.map(({ id }) => {
    const role = roleOf(partition, id);
    const lag = roomy && (role === "behind" || role === "learner") && partition.lag[id];
    return element(`i.cell.${role}`, lag ? compact(lag) : []);
  });
  const title = describe(partition).join("\n");
  const caption = element("small", roomy || index % 5 === 0 ? partition.partition : []);
  return element("button.column", [caption, ...cells], {
    title,
    value: nameOf(partition),
    "aria-label": title,
    "aria-pressed": nameOf(partition) === chosen,
    tabindex: roomy || index === 0 ? 0 : -1,
  });
}

function roleOf({ leader, replicas, learners, in_sync, lag }, broker) {
  if (!replicas.includes(broker) && !learners.includes(broker)) return "absent";
  if (!(broker in lag)) return "down";
  if (leader === null) return "leaderless";
  if (broker === leader) return "leader";
  if (learners.includes(broker)) return "learner";
  return in_sync.includes(broker) ? "follower" : "behind";
}

function describe(partition) {
  const { leader, term, start, end, replicas, learners, lag } = partition;
  return [
    nameOf(partition),
    leader === null ? "no leader" : `term ${term}`,
    `start ${number(start)}, end ${number(end)}`,
    ...[...replicas, ...learners].map(
      (id) => `broker ${id}: ${ROLES[roleOf(partition, id)]}${lag[id] ? `, lag ${number(lag[id])}` : ""}`,
    ),
  ];
}

$("filter").oninput = $("troubled").onchange = () => showMap(status);
$("map").onclick = ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  chosen = button.value;
  showMap(status);
  browse(...chosen.split("/"));
};
$("map").onkeydown = ({ key, target }) => {
  ({ ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling })[key]?.focus();
};
