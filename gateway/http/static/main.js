// Keeps the page up to date while it is in view.

import { get, sleep } from "./api.js";
import { $ } from "./dom.js";
import { refreshGroups } from "./groups.js";
import { showMap } from "./map.js";
import { showOverview, showVerdict } from "./overview.js";
import { notePartitions } from "./records.js";
import { showThroughput } from "./throughput.js";

async function refreshStatus() {
  let status;
  try {
    status = await get("status");
  } catch (error) {
    showVerdict("critical", "out of touch");
    $("outage").textContent = `Cannot get the cluster's status: ${error.message}. Trying again.`;
  }
  $("outage").hidden = Boolean(status);
  document.body.classList.toggle("stale", !status);
  if (!status) return;
  document.querySelector("main").hidden = false;
  showOverview(status);
  showThroughput(status.partitions);
  showMap(status);
  notePartitions(status.partitions);
}

// A cluster that is slow to answer is asked less often.
async function repeat(refresh, pauseMs) {
  for (;;) {
    const began = performance.now();
    if (!document.hidden) await refresh();
    await sleep(Math.min(Math.max(pauseMs, 4 * (performance.now() - began)), 3 * pauseMs));
  }
}

repeat(refreshStatus, 1000);
repeat(refreshGroups, 3000);
