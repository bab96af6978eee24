// Keeps the page up to date while it is in view, and says so when it cannot.

import { get, sleep } from "./api.js";
import { $ } from "./dom.js";
import { refreshGroups, showGroupsStale } from "./groups.js";
import { showMap } from "./map.js";
import { showOutage, showOverview } from "./overview.js";
import { notePartitions } from "./records.js";
import { showThroughput, showThroughputUnknown } from "./throughput.js";

const OVERDUE_MS = 4000;

async function refreshStatus() {
  const status = await get("status");
  document.querySelector("main").hidden = false;
  showOverview(status);
  showThroughput(status.partitions);
  showMap(status);
  notePartitions(status.partitions);
}

function showStatusStale(reason) {
  if (!$("login").hidden) return;
  showOutage(reason);
  showThroughputUnknown();
}

// `showStale` is given the reason when a refresh fails or is overdue. A cluster that is slow is asked less often.
async function repeat(refresh, showStale, pauseMs) {
  for (;;) {
    const began = performance.now();
    const overdue = setTimeout(showStale, OVERDUE_MS, "the answer is overdue");
    if (!document.hidden) await refresh().catch((error) => showStale(error.message));
    clearTimeout(overdue);
    await sleep(Math.min(Math.max(pauseMs, 4 * (performance.now() - began)), 3 * pauseMs));
  }
}

repeat(refreshStatus, showStatusStale, 1000);
repeat(refreshGroups, showGroupsStale, 2000);
