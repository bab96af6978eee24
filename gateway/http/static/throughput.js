// Records a second, from how far the partitions' ends move between two looks.

import { $, compact, counted, element, number, show } from "./dom.js";
import { token } from "./session.js";

const WINDOW_MS = 120_000;
const SHORTEST_WINDOW_MS = 15_000;
const BUSIEST = 4;

let ends = new Map();
let seenAt = null;
let points = [];

export function showThroughputUnknown(reason = "Unknown while the page is out of touch.") {
  $("rate").textContent = "?";
  show($("busiest"), [new Text(reason)]);
}

export function showThroughput(partitions) {
  if (token && !partitions.length) return showThroughputUnknown("This token sees no topics.");
  const now = performance.now();
  const rates = new Map();
  const before = ends;
  ends = new Map();
  for (const { topic, partition, leader, end } of partitions) {
    if (leader === null) continue; // its end may be that of a replica that is behind
    const name = `${topic}/${partition}`;
    ends.set(name, end);
    if (end > before.get(name)) {
      rates.set(topic, (rates.get(topic) ?? 0) + (1000 * (end - before.get(name))) / (now - seenAt));
    }
  }
  if (seenAt !== null) {
    const rate = [...rates.values()].reduce((sum, it) => sum + it, 0);
    points = [...points.filter(({ at }) => at > now - WINDOW_MS), { at: now, rate }];
    $("rate").textContent = number(rate);
    draw(now);
    showBusiest(rates, partitions.length - ends.size);
  }
  seenAt = now;
}

function draw(now) {
  const peak = Math.max(10, ...points.map(({ rate }) => rate));
  const step = 10 ** Math.floor(Math.log10(peak)) / 2;
  const ceiling = Math.ceil((1.1 * peak) / step) * step;
  const spanMs = Math.max(SHORTEST_WINDOW_MS, now - points[0].at);
  const x = (at) => 100 - (100 * (now - at)) / spanMs;
  const line = `M${points.map(({ at, rate }) => `${x(at)} ${100 - (100 * rate) / ceiling}`).join("L")}`;
  $("line").setAttribute("d", line);
  $("area").setAttribute("d", `${line}V100H${x(points[0].at)}Z`);
  $("ceiling").textContent = `${compact(ceiling)}/s · last ${number(spanMs / 1000)} s`;
}

function showBusiest(rates, leaderless) {
  const busiest = [...rates].sort((a, b) => b[1] - a[1]).slice(0, BUSIEST);
  const shown = busiest.map(([topic, rate]) => element("span", [element("b", topic), ` ${number(rate)}/s`]));
  if (leaderless) shown.push(element("span", `Not counted: ${counted(leaderless, "partition")} without a leader.`));
  const idle = `Nothing is being appended${token ? " to the topics that this token sees" : ""}.`;
  show($("busiest"), shown.length ? shown : [new Text(idle)]);
}
