// Reading one partition. An answer of the API stops at 4 MiB, so a page of large records takes several.

import { call } from "./api.js";

const MAX_ANSWERS = 4; // for one page, which is made shorter if it would take more
const CHECK_RIGHT_MS = 3000;

export class Partition {
  topicId = null; // as of the last answer
  checkRightAt = 0;

  constructor(topic, number, cancel) {
    this.name = `${topic}/${number}`;
    this.path = `topics/${encodeURIComponent(topic)}/partitions/${encodeURIComponent(number)}/records`;
    this.cancel = cancel;
  }

  async read(from, limit) {
    const { body, headers } = await call(`${this.path}?${new URLSearchParams({ from, limit })}`, this.cancel);
    this.topicId = headers.get("quorumlog-topic-id");
    return body;
  }

  // A token that may only write is told the end too. A search by time takes the right to read, and costs little.
  async end() {
    if (performance.now() > this.checkRightAt) {
      await this.read("9999-12-31T00:00:00Z", 1);
      this.checkRightAt = performance.now() + CHECK_RIGHT_MS;
    }
    return (await this.read("latest", 1)).next;
  }

  // Up to `count` records, from a position or a time on.
  async from(place, count) {
    const records = [];
    for (let answers = 0; answers < MAX_ANSWERS && records.length < count; answers++) {
      const page = await this.read(place, count - records.length);
      if (!page.records.length) break;
      records.push(...page.records);
      place = page.next;
    }
    return records;
  }

  // The records just before `end`, reaching back as far as `first` if their size and retention allow.
  async before(end, first) {
    let records = [];
    for (let next = Math.max(0, first); next < end; ) {
      const page = await this.read(next, end - next).catch((error) => {
        if (error.details?.start > next) return { records: [], next: error.details.start };
        throw error;
      });
      if (page.next === next) break;
      records.push(...page.records.filter((it) => it.position < end));
      next = page.next;
      const affordable = page.records.length * (MAX_ANSWERS - 1);
      if (affordable && end - next > affordable) [records, next] = [[], end - affordable];
    }
    return records;
  }
}
