// The record browser: a page of one partition with the newest on top, or its tail.

import { get, sleep } from "./api.js";
import { $, element, number, show } from "./dom.js";

const PAGE = 50;
const MAX_ROWS = 200; // of a tail
const MAX_CHARACTERS = 2000;
const WAIT_S = 2; // a browser has six connections to a host, and an abandoned wait keeps one
const TAIL_PAUSE_MS = 300;

let partitions = [];
let shown = { first: 0, next: 0, start: 0 };
let latestView = 0; // an answer to an earlier one is dropped

export function notePartitions(latest) {
  partitions = latest;
  const topic = $("topic").value;
  const topics = [...new Set(partitions.map((it) => it.topic))];
  show($("topic"), topics.map((name) => element("option", name)));
  if (topics.includes(topic)) $("topic").value = topic;
}

export function browse(topic, partition) {
  $("topic").value = topic;
  $("partition").value = partition;
  $("from").value = "";
  view();
}

// Without `from`, the newest records.
async function view(from = "", { tail = false, limit = PAGE } = {}) {
  const mine = ++latestView;
  const [topic, partition] = [$("topic").value, Number($("partition").value)];
  const range = () => partitions.find((it) => it.topic === topic && it.partition === partition) ?? { start: 0, end: 0 };
  const newest = () => Math.max(range().start, range().end - PAGE);
  const read = (query) => get(`topics/${topic}/partitions/${partition}/records?${new URLSearchParams(query)}`);
  $("tail").ariaPressed = tail;
  $("older").disabled = $("newer").disabled = true;
  try {
    // The end that the page knows of is a moment old, so the newest records may lie beyond it.
    let page = await read(from === "" ? { from: newest() } : { from, limit });
    if (mine !== latestView) return;
    page.records = page.records.slice(-PAGE);
    $("records").replaceChildren();
    shown = { first: page.records[0]?.position ?? page.next, next: page.next, start: range().start };
    add(page.records);
    $("older").disabled = tail || shown.first <= shown.start;
    $("newer").disabled = tail;
    const held = page.records.length ? `positions ${number(shown.first)} to ${number(page.next - 1)}` : "no records here";
    $("records-note").textContent = `${topic}/${partition}: ${tail ? "following" : held}`;
    while (tail && mine === latestView) {
      await sleep(TAIL_PAUSE_MS);
      // A busy partition outruns any reader of this page, so the tail skips ahead.
      page = await read({ from: Math.max(page.next, newest()), limit: MAX_ROWS, wait: WAIT_S });
      if (mine === latestView) add(page.records);
    }
  } catch (error) {
    if (mine !== latestView) return;
    $("tail").ariaPressed = false;
    $("records").replaceChildren();
    $("records-note").replaceChildren(element("span.error", `Cannot read ${topic}/${partition}: ${error.message}`));
  }
}

function add(records) {
  $("records").prepend(...records.map(row).reverse());
  for (const old of [...$("records").children].slice(MAX_ROWS)) old.remove();
}

function row(record) {
  const time = new Date(record.timestamp).toJSON()?.replace("T", " ").slice(0, -1) ?? record.timestamp;
  const headers = record.headers
    .slice(0, PAGE)
    .map((it) => element("div.quiet", [element("bdi", it.name.slice(0, MAX_CHARACTERS)), ": ", ...field(it, "value")]));
  return element("tr", [
    element("td.number", number(record.position)),
    element("td.data.quiet", time),
    element("td.bytes", field(record, "key")),
    element("td.bytes", [...field(record, "value"), ...headers]),
  ]);
}

function field(holder, name) {
  const base64 = holder[`${name}_base64`];
  const text = base64 ?? holder[name];
  if (text === null) return [element("span.quiet", "–", { title: "null" })];
  const parts = [element("bdi", text.slice(0, MAX_CHARACTERS))];
  if (base64) parts.unshift(element("span.pill", "base64"), " ");
  if (text.length > MAX_CHARACTERS) parts.push(" ", element("span.pill", `${number(text.length - MAX_CHARACTERS)} more`));
  return parts;
}

$("browse").onsubmit = (event) => {
  event.preventDefault();
  view($("from").value.trim());
};
$("topic").onchange = () => browse($("topic").value, 0);
$("newer").onclick = () => view(shown.next);
$("older").onclick = () => {
  const from = Math.max(shown.start, shown.first - PAGE);
  view(from, { limit: shown.first - from });
};
$("tail").onclick = () => {
  if ($("tail").ariaPressed === "true") {
    latestView++;
    $("tail").ariaPressed = false;
    $("records-note").textContent = "Paused.";
  } else if ($("browse").reportValidity()) {
    view("", { tail: true });
  }
};
