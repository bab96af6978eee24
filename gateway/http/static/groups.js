// Consumer groups and their lag.

import { get } from "./api.js";
import { $, counted, element, number, show } from "./dom.js";

const MAX_GROUPS = 50; // each costs a look at all of its partitions
const TONES = { stable: ".good", rebalancing: ".warning", empty: "" };

export async function refreshGroups() {
  try {
    const { groups } = await get("groups");
    const rows = [];
    for (const group of groups.slice(0, MAX_GROUPS)) {
      // It may have been deleted since, or one of its partitions may have no leader.
      rows.push(row(await get(`groups/${encodeURIComponent(group.name)}`).catch(() => group)));
    }
    show($("groups"), rows);
    const left = groups.length - rows.length;
    const more = left ? `quorumlog group list shows the other ${counted(left, "group")}.` : "";
    $("groups-note").textContent = groups.length ? more : "No groups yet.";
  } catch (error) {
    show($("groups"), []);
    $("groups-note").textContent = `Cannot list the groups: ${error.message}.`;
  }
}

function row({ name, state, members, lag, partitions = [] }) {
  return element("tr", [
    element("td.name", element("b", name)),
    element("td", element(`span.pill${TONES[state]}`, state)),
    element("td.name.spare", [...new Set(partitions.map((it) => it.topic))].join(", ")),
    element("td.number", members ? number(members.length) : "?"),
    element("td.number", members ? number(lag) : "?"),
  ]);
}
