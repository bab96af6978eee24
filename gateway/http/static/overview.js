// The verdict, the problems and the brokers.

import { $, counted, element, number, show } from "./dom.js";

const VERDICTS = { critical: "failing", warning: "degraded" };

export function showVerdict(severity, word) {
  $("verdict").className = `pill ${severity}`;
  show($("verdict"), [new Text(word)]);
  document.title = `Quorumlog: ${word}`;
}

export function showOverview(status) {
  const { problems, partitions } = status;
  const gravest = problems[0]?.severity;
  showVerdict(gravest in VERDICTS ? gravest : "good", VERDICTS[gravest] ?? "healthy");
  show($("cluster"), [new Text(`cluster ${status.cluster_id}`)]);
  show($("problems"), problems.map(problemRow));
  show($("brokers"), status.brokers.map((broker) => brokerRow(broker, status)));
  const topics = new Set(partitions.map((it) => it.topic)).size;
  const kept = partitions.reduce((sum, it) => sum + it.end - it.start, 0);
  const totals = [counted(topics, "topic"), counted(partitions.length, "partition"), counted(kept, "record")];
  $("totals").textContent = totals.join(" · ");
}

function problemRow({ severity, message, cure }) {
  const advice = cure.split("`").map((part, index) => (index % 2 ? element("code", part) : part));
  const words = [element("span.severity", severity), element("b", message), element("span.quiet", advice)];
  return element(`p.problem.${severity}`, words);
}

function brokerRow({ id, address, alive }, { controller, partitions }) {
  const count = (holds) => number(partitions.filter(holds).length);
  const state = [alive ? element("span.pill.good", "alive") : element("span.pill.critical", "down")];
  if (id === controller) state.push(" ", element("span.pill", "controller"));
  return element("tr", [
    element("td", element("b", id)),
    element("td.data.spare", address),
    element("td", state),
    element("td.number", count((it) => it.leader === id)),
    element("td.number", `${count((it) => it.in_sync.includes(id))} / ${count((it) => it.replicas.includes(id))}`),
  ]);
}
