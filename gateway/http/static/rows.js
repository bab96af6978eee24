// How a record looks: as a row with the start of each field, and whole in a dialog.

import { $, counted, element, number } from "./dom.js";

const PREVIEW_CHARACTERS = 300;
const PREVIEW_HEADERS = 5;

const timeOf = ({ timestamp }) => new Date(timestamp).toJSON()?.replace("T", " ").slice(0, -1) ?? `${timestamp} ms`;

// The way back from a position or a time as the page shows it. The API judges anything else.
export function placeFrom(text) {
  if (/^\d{1,3}(,\d{3})+$/.test(text)) return text.replaceAll(",", "");
  const time = /^(\d{4}-\d\d-\d\d)(?:[ T]+([\d:.]+))?(?: UTC)?$/.exec(text);
  return time ? `${time[1]}T${time[2] ?? "00:00"}Z` : text;
}

export function row(record) {
  const { position, headers } = record;
  const open = (label) => element("button.plain", label, { value: position, title: "Open the record" });
  const preview = (holder, name) => {
    const left = (holder[`${name}_base64`] ?? holder[name] ?? "").length - PREVIEW_CHARACTERS;
    return [...field(holder, name, PREVIEW_CHARACTERS), ...(left > 0 ? [" ", open(`${number(left)} more`)] : [])];
  };
  const line = (header) => element("div.quiet", [...preview(header, "name"), ": ", ...preview(header, "value")]);
  const lines = headers.slice(0, PREVIEW_HEADERS).map(line);
  const hidden = headers.length - lines.length;
  if (hidden) lines.push(element("div", open(counted(hidden, "more header"))));
  const cells = [
    element("td.number", open(number(position))),
    element("td.data.quiet", timeOf(record)),
    element("td.bytes", preview(record, "key")),
    element("td.bytes", [...preview(record, "value"), ...lines]),
  ];
  return element("tr", cells, { "data-position": position });
}

export function gapRow(first, end) {
  const words = `${counted(end - first, "record")} not shown: positions ${number(first)} to ${number(end - 1)}`;
  return element("tr.gap", element("td", element("button.plain", words, { value: first }), { colspan: 4 }));
}

export function showWhole(record) {
  // As one text, since there may be 262,144 of them.
  const line = (it) => `${it.name}: ${it.value_base64 ? `(base64) ${it.value_base64}` : (it.value ?? "(null)")}`;
  const parts = {
    "Time (UTC)": timeOf(record),
    Key: field(record, "key"),
    [counted(record.headers.length, "header")]: record.headers.map(line).join("\n"),
    Value: field(record, "value"),
  };
  const entries = Object.entries(parts).flatMap(([name, it]) => [element("dt", name), element("dd.bytes", it)]);
  $("whole").replaceChildren(element("dl", entries));
}

function field(holder, name, mostCharacters = Infinity) {
  const base64 = holder[`${name}_base64`];
  const text = base64 ?? holder[name];
  if (text === null) return [element("span.quiet", "–", { title: "null" })];
  const shown = element("bdi", text.slice(0, mostCharacters));
  return base64 ? [element("span.pill", "base64"), " ", shown] : [shown];
}
