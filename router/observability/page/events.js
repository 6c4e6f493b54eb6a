// The list of events: the cluster's own decisions, and the changes that this page has seen.

import { byId, clock, element } from "./dom.js";

const MOST_EVENTS = 200;
let lastDecision = 0;

export function addEvent(text, tone = "", ms = Date.now()) {
  const list = byId("events");
  list.prepend(element("li", {}, element("time", {}, clock(ms)), " ", element("span", { class: tone }, text)));
  list.children[MOST_EVENTS]?.remove();
}

export function addDecisions(decisions) {
  for (const { time, wanted, reason } of decisions.filter(({ time }) => time > lastDecision)) {
    addEvent(`${reason}. Wanted: ${wanted.prefill} prefill and ${wanted.decode} decode.`, "", 1e3 * time);
    lastDecision = time;
  }
}
