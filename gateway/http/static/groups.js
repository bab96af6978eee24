// Consumer groups. Lag is worked out from the cluster's status, so a partition that is down holds up no other.

import { get } from "./api.js";
import { $, cell, clockTime, counted, element, number, show } from "./dom.js";
import { token } from "./session.js";
import { changeView, onView, view } from "./view.js";

const MAX_GROUPS = 50; // each costs a request
const AT_ONCE = 3; // a browser has six connections to a host
const TONES = { stable: ".good", rebalancing: ".warning", empty: "" };

let groups = [];
let groupsAt = null;

const matches = ({ name }) => name.toLowerCase().includes($("group-filter").value.trim().toLowerCase());
const sum = (partitions, field) => partitions.reduce((total, it) => total + (it[field] ?? 0), 0);

export async function refreshGroups() {
  const all = (await get("groups")).groups;
  const wanted = all.filter(matches);
  const found = [];
  for (let first = 0; first < Math.min(wanted.length, MAX_GROUPS); first += AT_ONCE) {
    found.push(...(await Promise.all(wanted.slice(first, Math.min(first + AT_ONCE, MAX_GROUPS)).map(positionsOf))));
  }
  // After the positions, so that none lies past its partition's end.
  const { partitions } = found.length ? await get("status") : { partitions: [] };
  const ranges = new Map(partitions.map((it) => [`${it.topic}/${it.partition}`, it]));
  groups = found.map((group) => ({ ...group, partitions: group.partitions.map((it) => withLag(it, ranges)) }));
  groupsAt = new Date();
  showGroups();
  $("groups-card").classList.remove("stale");
  $("groups-note").textContent = noteOn(all.length, wanted.length);
}

export function showGroupsStale(reason) {
  $("groups-card").classList.add("stale");
  const since = groups.length ? ` These figures are from ${clockTime(groupsAt)}.` : "";
  show($("groups-note"), [element("span.error", `Cannot get the groups: ${reason}.${since}`)]);
}

// `members` is null if the group has just been deleted, or if no URL can name it, as with "..".
async function positionsOf(group) {
  const found = await get(`groups/${encodeURIComponent(group.name)}/positions`).catch((error) => {
    if (error.passing) throw error;
  });
  return found?.name === group.name ? found : { ...group, members: null, partitions: [] };
}

// Without a leader, the end that the status gives may be behind, so the lag is unknown.
function withLag(place, ranges) {
  const range = ranges.get(`${place.topic}/${place.partition}`);
  if (!range || range.leader === null) return { ...place, end: null, lag: null, missed: null };
  const position = place.position ?? range.start;
  const lag = Math.max(0, range.end - Math.max(range.start, position));
  return { ...place, end: range.end, lag, missed: Math.max(0, range.start - position) };
}

function noteOn(existing, wanted) {
  if (!existing) return token ? "This token sees no groups." : "No groups yet.";
  if (!wanted) return "No group matches.";
  const more = wanted > MAX_GROUPS ? `Filter to see the other ${counted(wanted - MAX_GROUPS, "group")}. ` : "";
  return more + (token ? "Lag counts only the topics that this token sees." : "");
}

function showGroups() {
  const opened = view().group;
  const rowsOf = (group) => (group.name === opened ? [row(group, true), details(group)] : [row(group, false)]);
  show($("groups"), groups.filter(matches).flatMap(rowsOf));
}

function row({ name, state, members, partitions }, opened) {
  return element("tr", [
    cell("", element("button.plain", element("b", name), { value: name, "aria-expanded": opened }), ".name"),
    cell("", element(`span.pill${TONES[state]}`, state)),
    cell("Topics", [...new Set(partitions.map((it) => it.topic))].join(", ") || "–", ".name"),
    cell("Members", members ? number(members.length) : "unknown", ".number"),
    cell("Lag", lagOf(partitions), ".number"),
  ]);
}

function lagOf(partitions) {
  const [lag, missed] = [sum(partitions, "lag"), sum(partitions, "missed")];
  const known = partitions.length && partitions.every((it) => it.lag !== null);
  const text = known ? number(lag) : element("span.pill.warning", lag ? `at least ${number(lag)}` : "unknown");
  const title = "Retention deleted these records before the group handled them.";
  return missed ? [element("span.pill.critical", `${number(missed)} missed`, { title }), " ", text] : text;
}

function details({ members, partitions }) {
  const heads = [["", "Partition"], ["", "Member"], ...["Position", "End", "Lag"].map((name) => [".number", name])];
  const rows = partitions.map((it) =>
    element("tr", [
      cell("", `${it.topic}/${it.partition}`, ".name"),
      cell("Member", it.member ?? "–", ".name"),
      cell("Position", it.position === null ? "none saved" : number(it.position), ".number"),
      cell("End", it.end === null ? "no leader" : number(it.end), ".number"),
      cell("Lag", lagOf([it]), ".number"),
    ]),
  );
  const head = element("thead", element("tr", heads.map(([kind, name]) => element(`th${kind}`, name))));
  const who = element("p.name", `Members: ${members ? members.join(", ") || "none" : "unknown"}`);
  const table = element("div.scroll.tall", element("table", [head, element("tbody", rows)]));
  return element("tr.details", element("td", [who, table], { colspan: 5 }));
}

$("groups").onclick = ({ target }) => {
  const name = target.closest("button")?.value;
  if (name === undefined) return;
  changeView({ group: name === view().group ? "" : name });
  showGroups();
  $("groups").querySelector(".details")?.previousSibling.scrollIntoView({ block: "center" });
};
$("group-filter").oninput = () => {
  changeView({ groups: $("group-filter").value });
  showGroups();
};
onView(() => {
  $("group-filter").value = view().groups ?? "";
  showGroups();
});
