// The panel beside the chat.

import { byId, element } from "./dom.js";

// The first reading is thus compared with the server's start.
let earlier = { prompt_tokens: 0, completion_tokens: 0, decode_seconds: 0, expert_hits: 0, expert_misses: 0 };

/** A rate stays as it is until the server has done more work. */
export function showFigures(now) {
  const gain = (name) => now[name] - earlier[name];
  // An answer's first token comes with its prompt, and takes none of the time for decoding.
  const tokens = gain("completion_tokens") - (gain("prompt_tokens") > 0 ? 1 : 0);
  if (tokens > 0 && gain("decode_seconds") > 0) {
    const speed = tokens / gain("decode_seconds");
    byId("speed").textContent = speed.toFixed(speed < 100 ? 1 : 0);
  }
  const routed = gain("expert_hits") + gain("expert_misses");
  if (routed > 0) byId("hits").textContent = `${((100 * gain("expert_hits")) / routed).toFixed(1)}%`;
  earlier = now;

  if (document.title !== now.model) document.title = byId("model").textContent = now.model;
  byId("memory").replaceChildren(...[...now.cards, now.ram].map(memoryBar));
  showActivity(now.running || now.waiting ? `${now.running} running, ${now.waiting} waiting` : "Idle");
}

export function showActivity(words) {
  byId("activity").textContent = words;
}

function memoryBar({ name, used_bytes, total_bytes }) {
  const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
  const bar = element("progress", { max: total_bytes, value: used_bytes, ariaHidden: "true" });
  const amount = element("dd", {}, [`${gib(used_bytes)} of ${gib(total_bytes)} GiB`, bar]);
  return element("div", {}, [element("dt", {}, [name]), amount]);
}
