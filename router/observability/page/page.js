// The page at `/`. It polls the cluster, and says so whenever what it shows is not live.

import { call, typedKey } from "./calls.js";
import { addReading, drawCharts } from "./charts.js";
import "./chat.js";
import { byId, clock, say } from "./dom.js";
import { addDecisions, addEvent } from "./events.js";
import { showSettings } from "./sizes.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const PATIENCE_MS = 3000;
const LOCKED_POLL_MS = 30_000; // each refusal is a line in the access log
let unreachableSince = null;
let refused = null;

const typedKeys = () => `${typedKey("api")} ${typedKey("admin")}`;

function showKey(kind, isRight) {
  const verdict = isRight ? ["Accepted", "good"] : ["This key is wrong", "bad"];
  say(byId(`${kind}-key-state`), ...(typedKey(kind) && isRight !== null ? verdict : [""]));
}

function show(cluster, config) {
  const streams = cluster.ingresses.reduce((sum, ingress) => sum + ingress.streams, 0);
  say(byId("summary"), `${cluster.model} · ${streams} ${streams === 1 ? "stream" : "streams"}`);
  showKey("admin", cluster.caller.is_admin);
  showKey("api", cluster.caller.api_key ? true : null); // beside the admin key, or on an open server, it is not checked
  addDecisions(cluster.decisions);
  showWorkers(cluster);
  showSettings(config);
  addReading(cluster);
}

function showLocked() {
  for (const kind of ["api", "admin"]) showKey(kind, false);
  const hasTried = typedKey("api") || typedKey("admin");
  say(byId("health"), hasTried ? "Locked: that key is wrong." : "Locked: enter the API key or the admin key.", "warning");
}

function showUnreachable(error, askedAt) {
  const cause = error.name === "TimeoutError" ? "It does not answer." : error.status ? error.message : "It cannot be connected to.";
  if (unreachableSince === null) {
    unreachableSince = askedAt;
    addEvent(`The server is unreachable. ${cause}`, "bad", askedAt);
  }
  say(byId("health"), `Unreachable since ${clock(unreachableSince)}. ${cause} The figures are from before then.`, "bad");
}

function noteReached() {
  if (unreachableSince !== null) addEvent("The server answers again.", "good");
  unreachableSince = null;
}

async function poll() {
  const askedAt = Date.now();
  const keys = typedKeys();
  if (refused?.keys === keys && askedAt - refused.ms < LOCKED_POLL_MS) return setTimeout(poll, POLL_MS / 4);
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const read = async (path) => (await call("GET", path, { signal })).json();
  const reports = await Promise.all([read("v1/cluster"), read("v1/cluster/config")]).catch((error) => error);
  setTimeout(poll, POLL_MS);
  const isLive = Array.isArray(reports);
  refused = reports.status === 401 ? { keys, ms: askedAt } : null;
  document.body.classList.toggle("stale", !isLive);
  if (!isLive && !refused) return showUnreachable(reports, askedAt);
  noteReached();
  if (isLive) show(...reports);
  else if (keys === typedKeys()) showLocked();
  drawCharts();
}

setInterval(drawCharts, POLL_MS);
addEventListener("resize", drawCharts);
poll();
