// Records a second, from how far the partitions' ends move between two looks.

import { $, compact, element, number, show } from "./dom.js";

const WINDOW_MS = 120_000;
const SHORTEST_WINDOW_MS = 15_000;
const BUSIEST = 4;

let ends = new Map();
let seenAt = null;
let points = [];

export function showThroughput(partitions) {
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
    showBusiest(rates);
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

function showBusiest(rates) {
  const busiest = [...rates].sort((a, b) => b[1] - a[1]).slice(0, BUSIEST);
  const shown = busiest.map(([topic, rate]) => element("span", [element("b", topic), ` ${number(rate)}/s`]));
  show($("busiest"), shown.length ? shown : [new Text("Nothing is being appended.")]);
}
