// The pools' workers, and the cluster's health at a glance.

import { byId, element, rowsFor, say } from "./dom.js";
import { addEvent } from "./events.js";

const ROLES = ["prefill", "decode"];
const DEAD_SHOWN_MS = 60_000;
const TONES = { ready: "good", dead: "bad" };
let last = null;
let dead = [];

// A parallel group counts as one worker.
const counted = (workers) => workers.filter((worker) => !worker.rank);
const wantedOf = (cluster) => cluster.wanted.prefill + cluster.wanted.decode;
const shortfall = (cluster) => Math.max(wantedOf(cluster) - counted(cluster.workers).length, 0);
const spelled = ({ replica, cause }) => `${replica}: ${cause}`;

function noteChanges(cluster) {
  const before = new Map(last.workers.map((worker) => [worker.id, worker]));
  for (const { id, state, role } of cluster.workers) {
    const earlier = before.get(id);
    before.delete(id);
    if (!earlier) addEvent(`${id} has joined.`, "good");
    else if (earlier.state !== state) addEvent(`${id} is ${state}.`, TONES[state] ?? "warning");
    else if (earlier.role !== role) addEvent(`${id} has the role ${role}.`);
  }
  for (const worker of before.values()) {
    const wasWanted = wantedOf(cluster) >= counted(last.workers).length && worker.state === "ready";
    addEvent(`${worker.id} ${wasWanted ? "has died" : "has left"}.`, wasWanted ? "bad" : "");
    if (wasWanted) dead.push({ ...worker, state: "dead", since: Date.now() });
  }
  const known = last.problems.map(spelled);
  for (const text of cluster.problems.map(spelled)) if (!known.includes(text)) addEvent(text, "bad");
}

function makeRow() {
  const cells = [["span", "name"], ["b", ""], ["span", "work"], ["meter", ""]];
  return element("li", {}, ...cells.map(([tag, kind]) => element(tag, { class: kind })));
}

function showPool(role, cluster) {
  const present = cluster.workers.filter((worker) => worker.role === role);
  const ready = counted(present).filter((worker) => worker.state === "ready").length;
  const wanted = cluster.wanted[role];
  say(byId(`${role}-size`), `${ready} ready of ${wanted} wanted`, ready < wanted ? "warning" : "");
  const coming = Math.min(Math.max(wanted - counted(present).length, 0), shortfall(cluster));
  const starting = coming ? [{ id: `${coming} more`, state: "starting" }] : [];
  const workers = [...dead.filter((worker) => worker.role === role), ...starting, ...present];
  rowsFor(byId(role), workers.map(({ id }) => id), makeRow).forEach((row, place) => {
    const worker = workers[place];
    const [name, state, work, meter] = row.children;
    const runs = present.includes(worker);
    row.title = worker.host ?? "";
    say(name, worker.id);
    say(state, worker.state, TONES[worker.state] ?? "warning");
    say(work, runs ? `${worker.running} running, ${worker.waiting} waiting` : "");
    meter.style.visibility = runs ? "" : "hidden";
    if (runs) {
      meter.value = worker.blocks_held / worker.blocks_total;
      meter.title = `KV cache: ${worker.blocks_held} of ${worker.blocks_total} blocks`;
    }
  });
}

function showHealth(cluster) {
  const inState = (state) => counted(cluster.workers).filter((worker) => worker.state === state).length;
  const counts = { starting: shortfall(cluster), loading: inState("loading"), sleeping: inState("sleeping"), draining: inState("draining"), drained: inState("drained") };
  const facts = [`${inState("ready")} of ${wantedOf(cluster)} workers ready`];
  for (const [state, count] of Object.entries(counts)) if (count) facts.push(`${count} ${state}`);
  if (cluster.problems.length) facts.push(`${cluster.problems.length} with a problem`);
  if (!cluster.exact) facts.push("answers are not exact");
  const isWhole = inState("ready") >= wantedOf(cluster) && cluster.exact && !cluster.problems.length;
  const idle = inState("sleeping") ? ["Asleep", "warning"] : ["Not serving", "bad"];
  const [verdict, tone] = !inState("ready") ? idle : isWhole ? ["Healthy", "good"] : ["Degraded", "warning"];
  say(byId("health"), `${verdict}: ${facts.join(", ")}`, tone);
}

export function showWorkers(cluster) {
  if (last) noteChanges(cluster);
  last = cluster;
  const ids = cluster.workers.map(({ id }) => id); // one that was only frozen comes back
  dead = dead.filter(({ id, since }) => Date.now() - since < DEAD_SHOWN_MS && !ids.includes(id));
  for (const role of ROLES) showPool(role, cluster);
  rowsFor(byId("problems"), cluster.problems.map(spelled), (text) => element("li", {}, text));
  showHealth(cluster);
}
