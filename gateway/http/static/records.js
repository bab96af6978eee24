// The record browser: a page of one partition with the newest on top, or its tail.
//
// The view names a `topic` and a `partition`, and at most one of `from`, `before` and `tail`. With none of those it is
// the newest page. The partition is asked for its end all the while, which shows if it is deleted or forbidden.

import { sleep } from "./api.js";
import { $, element, number, show } from "./dom.js";
import { Partition } from "./partition.js";
import { gapRow, placeFrom, row, showWhole } from "./rows.js";
import { changeView, onView, view } from "./view.js";

const PAGE = 50;
const MAX_ROWS = 200; // of a tail
const MAX_NEW_ROWS = 100; // at one look, so that the mark of a gap below them is kept too
const PAUSE_MS = 1000;
const TAIL_PAUSE_MS = 400;
const NEWEST = { from: "", before: "", tail: "" };

let partitions = null;
let watching = new AbortController();
let partition = null;
let topicId = null;
let shown = null; // the rows run from position `first` up to but not including `next`

// The first call opens the view. Until then the page is hidden, and could not be scrolled to a record.
export function notePartitions(latest) {
  const opening = partitions === null;
  partitions = latest;
  showTopics();
  if (opening) onView(() => restore());
  if (opening && view().topic) $("records-card").scrollIntoView();
}

function showTopics() {
  const { topic } = view();
  const names = [...new Set(partitions.map((it) => it.topic))];
  const options = (topic && !names.includes(topic) ? [topic, ...names] : names).map((name) => element("option", name));
  show($("topic"), options);
  if (topic && $("topic").value !== topic) $("topic").value = topic;
}

export function browse(changes) {
  changeView({ ...NEWEST, ...changes }, { remember: true });
  restore();
}

function restore({ keepRows = false } = {}) {
  const { topic, partition: number = 0, from = "", tail } = view();
  watching.abort();
  watching = new AbortController();
  showTopics();
  $("partition").value = number;
  $("from").value = from;
  $("tail").ariaPressed = Boolean(tail);
  $("tail").textContent = tail ? "Pause" : "Tail";
  if (!keepRows) {
    clear();
    topicId = null;
  }
  $("records-note").textContent = topic ? `${topic}/${number}: loading` : "Choose a partition here, or on the map.";
  partition = topic ? new Partition(topic, number, watching.signal) : null;
  if (partition) watch(watching.signal);
  dispatchEvent(new Event("browse"));
}

function clear() {
  shown = null;
  $("records").replaceChildren();
  $("record").close();
  $("records-remark").textContent = "";
  $("older").disabled = $("newer").disabled = true;
}

async function watch(cancel) {
  while (!cancel.aborted) {
    try {
      if (!document.hidden) await look();
    } catch (error) {
      if (cancel.aborted) return;
      if (!error.passing) clear();
      const words = `Cannot read ${partition.name}: ${error.message}${error.passing ? ". Trying again." : ""}`;
      show($("records-note"), [element("span.error", words)]);
    }
    await sleep(view().tail ? TAIL_PAUSE_MS : PAUSE_MS);
  }
}

async function look() {
  const end = await partition.end();
  if (topicId && topicId !== partition.topicId) {
    clear();
    changeView({ from: "", before: "" });
    $("records-remark").textContent = "The topic was deleted and made again. These are the new one's records.";
  } else if (end < shown?.next) {
    clear(); // a forced recovery has lost the end
  }
  topicId = partition.topicId;
  const { topic, partition: chosen = 0, tail } = view();
  if (!shown) await showPage(end);
  else if (tail && end > shown.next) await follow(end);
  const start = partitions.find((it) => it.topic === topic && it.partition === Number(chosen))?.start ?? 0;
  $("older").disabled = shown.first <= start;
  $("newer").disabled = Boolean(tail) || shown.next >= end;
  const { first, next } = shown;
  const held = first < next ? `positions ${number(first)} to ${number(next - 1)}` : "no records";
  show($("records-note"), [new Text(`${partition.name}: ${tail ? "following" : held}`)]);
}

// A place where there is nothing shows the nearest page that has something.
async function showPage(end) {
  const { from, before } = view();
  const newest = () => partition.before(end, end - PAGE);
  const instead = async (reading, remark) => {
    const nearest = await reading;
    if (nearest.length) $("records-remark").textContent = remark;
    return nearest;
  };
  const oldest = () => instead(partition.from("earliest", PAGE), "Those are deleted. These are the oldest records.");
  let records, sought = false;
  if (from && from !== "latest") {
    records = await partition.from(placeFrom(from), PAGE).catch((error) => {
      if (error.details?.code !== "position_out_of_range") throw error;
      return Number(placeFrom(from)) < error.details.start ? oldest() : [];
    });
    sought = records.length > 0;
    if (!sought) records = await instead(newest(), `There is nothing from ${from} on. These are the newest records.`);
  } else if (Number(before) <= end) {
    records = await partition.before(Number(before), Number(before) - PAGE);
    if (!records.length) records = await oldest();
  } else {
    records = await newest();
  }
  shown = { first: records[0]?.position ?? end, next: records.length ? records.at(-1).position + 1 : end };
  $("records").replaceChildren(...records.map(row).reverse());
  $("records-scroll").scrollTop = 0;
  if (sought) {
    $("records").lastChild.className = "sought";
    $("records").lastChild.scrollIntoView({ block: "nearest" });
  }
}

// A busy partition outruns any reader of this page, so the tail skips ahead, and marks the place.
async function follow(end) {
  const records = await partition.before(end, Math.max(shown.next, end - MAX_NEW_ROWS));
  const first = records[0]?.position ?? end;
  if (first > shown.next) $("records").prepend(gapRow(shown.next, first));
  $("records").prepend(...records.map(row).reverse());
  for (const old of [...$("records").children].slice(MAX_ROWS)) old.remove();
  const oldest = [...$("records").children].findLast((it) => it.dataset.position);
  shown = { first: Number(oldest?.dataset.position ?? end), next: end };
}

// It is read again, since a tail of large records could not keep them all.
async function open(position) {
  const title = `${partition.name}, position ${number(position)}`;
  $("record-title").textContent = title;
  $("whole").textContent = "Loading";
  $("record").showModal();
  const wanted = () => $("record").open && $("record-title").textContent === title;
  try {
    const { records } = await partition.read(position, 1);
    if (wanted()) showWhole(records[0]);
  } catch (error) {
    if (wanted()) $("whole").replaceChildren(element("span.error", `Cannot read it: ${error.message}`));
  }
}

function browseAsChosen(changes) {
  if ($("browse").reportValidity()) browse({ topic: $("topic").value, partition: $("partition").value, ...changes });
}

$("browse").onsubmit = (event) => {
  event.preventDefault();
  browseAsChosen({ from: $("from").value.trim() });
};
$("topic").onchange = () => browse({ topic: $("topic").value, partition: 0, tail: view().tail ?? "" });
$("partition").onchange = () => {
  const typed = $("from").value.trim(); // a place that is on view belongs to the other partition
  browseAsChosen(typed && typed !== view().from ? { from: typed } : { tail: view().tail ?? "" });
};
$("newer").onclick = () => browse({ from: shown.next });
$("older").onclick = () => browse({ before: shown.first });
$("tail").onclick = () => {
  if (!view().tail) return browseAsChosen({ tail: 1 });
  changeView({ ...NEWEST, before: shown?.next ?? "" });
  restore({ keepRows: true });
};
$("records").onclick = ({ target }) => {
  const button = target.closest("button");
  if (button?.closest(".gap")) browse({ from: button.value });
  else if (button) open(Number(button.value));
};
$("record-close").onclick = () => $("record").close();
$("record").onclose = () => $("record").open || $("whole").replaceChildren();
