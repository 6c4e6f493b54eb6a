// The page at `/`. Whatever comes from the cluster or the user is set as text, never as markup.

const SECONDS_SHOWN = 120;
const SECONDS_IN_A_POINT = 5;
const byId = (id) => document.getElementById(id);
const readings = [];
const messages = [];
let ratioShown = "";

function element(tag, attributes, ...children) {
  const drawn = ["line", "path", "text"].includes(tag);
  const made = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

async function call(method, path, key, body) {
  const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body) });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function showPool(role, cluster) {
  const workers = cluster.workers.filter((worker) => worker.role === role);
  byId(`${role}-size`).textContent = `${workers.length} of ${cluster.wanted[role]} wanted`;
  byId(role).replaceChildren(...workers.map((worker) => {
    const work = `${worker.running} running, ${worker.waiting} waiting`;
    const title = `KV cache: ${worker.blocks_held} of ${worker.blocks_total} blocks`;
    return element("li", { class: worker.state, title: worker.host },
      element("span", {}, worker.id),
      element("span", {}, worker.state === "ready" ? work : worker.state),
      element("meter", { value: worker.blocks_held, max: worker.blocks_total, title }));
  }));
}

// In milliseconds, of what a histogram gained between two readings. Null if it gained nothing.
function quantile(name, before, after, share) {
  const counts = after[name].map((count, bucket) => Math.max(count - before[name][bucket], 0));
  let rank = share * counts.reduce((sum, count) => sum + count);
  for (const [bucket, count] of counts.entries()) {
    const low = after.bounds[bucket - 1] ?? 0, high = after.bounds[bucket] ?? low;
    if (count && rank <= count) return 1e3 * (low + (high - low) * rank / count);
    rank -= count;
  }
  return null;
}

function showChart(name) {
  const series = (share) => readings.map((after, at) =>
    quantile(name, readings[Math.max(at - SECONDS_IN_A_POINT, 0)], after, share));
  const lines = { median: series(0.5), tail: series(0.95) };
  const highest = Math.max(...lines.tail, 1), unit = 10 ** Math.floor(Math.log10(highest));
  const top = 2 * unit * Math.ceil(highest / unit / 2);
  const x = (at) => 595 - 535 * (readings.length - 1 - at) / SECONDS_SHOWN;
  const y = (ms) => 110 - 100 * ms / top;
  const path = (values) => values.map((ms, at) =>
    ms === null ? "" : `${(values[at - 1] ?? null) === null ? "M" : "L"}${x(at)} ${y(ms)}h0`).join("");
  byId(name).replaceChildren(
    ...[0, top / 2, top].flatMap((ms) => [
      element("line", { x1: 60, x2: 595, y1: y(ms), y2: y(ms) }),
      element("text", { x: 54, y: y(ms) + 4, "text-anchor": "end" }, `${ms} ms`),
    ]),
    element("text", { x: 60, y: 126 }, "2 minutes ago"),
    element("text", { x: 595, y: 126, "text-anchor": "end" }, "now"),
    ...Object.entries(lines).map(([kind, values]) => element("path", { class: kind, d: path(values) })));
  const latest = (values) => values.at(-1) === null ? "–" : `${Math.round(values.at(-1))} ms`;
  byId(`${name}-now`).replaceChildren(
    element("span", { class: "median" }, `median ${latest(lines.median)}`), ", ",
    element("span", { class: "tail" }, `95th percentile ${latest(lines.tail)}`));
}

function show(cluster) {
  const streams = cluster.ingresses.reduce((sum, ingress) => sum + ingress.streams, 0);
  byId("summary").textContent = `${cluster.model} · ${cluster.exact ? "exact" : "not exact"} · ${streams} streams`;
  byId("problems").replaceChildren(...cluster.problems.map(({ replica, cause }) =>
    element("li", {}, element("b", {}, replica), `: ${cause}`)));
  readings.push(cluster.latency);
  if (readings.length > SECONDS_SHOWN) readings.shift();
  ["prefill", "decode"].forEach((role) => showPool(role, cluster));
  ["first_token", "inter_token"].forEach(showChart);
  byId("decisions").replaceChildren(...cluster.decisions.toReversed().map(({ time, wanted, reason }) =>
    element("li", {}, element("time", {}, new Date(1e3 * time).toLocaleTimeString()), " ",
      element("b", {}, `${wanted.prefill}:${wanted.decode}`), ` ${reason}`)));
  const { prefill, decode } = cluster.wanted;
  if (ratioShown !== `${prefill}:${decode}`) { // or it would overwrite what is being typed
    ratioShown = `${prefill}:${decode}`;
    byId("ratio").prefill.value = prefill;
    byId("ratio").decode.value = decode;
  }
}

async function poll() {
  try {
    show(await (await call("GET", "v1/cluster", byId("admin-key").value || byId("api-key").value)).json());
  } catch (error) {
    byId("summary").textContent = error.message;
  }
  setTimeout(poll, 1000);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read, rest = ""; !(read = await reader.read()).done;) {
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) if (part !== "data: [DONE]") yield JSON.parse(part.slice("data:".length));
  }
}

byId("ratio").onsubmit = async (event) => {
  event.preventDefault();
  const fixed = ({ valueAsNumber }) => ({ min_replicas: valueAsNumber, max_replicas: valueAsNumber });
  const changes = { prefill: fixed(event.target.prefill), decode: fixed(event.target.decode) };
  byId("ratio-result").textContent = await call("PATCH", "v1/cluster/config", byId("admin-key").value, changes)
    .then(() => "", (error) => error.message);
};

byId("chat").onsubmit = async (event) => {
  event.preventDefault();
  const form = event.target, log = byId("conversation"), send = form.querySelector("button");
  const question = { role: "user", content: form.message.value }, answer = element("p", { class: "assistant" });
  log.append(element("p", { class: "user" }, question.content), answer);
  form.reset();
  send.disabled = true;
  try {
    const body = { messages: [...messages, question], stream: true, max_tokens: 512 };
    for await (const chunk of events(await call("POST", "v1/chat/completions", byId("api-key").value, body))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { content, reasoning_content } = chunk.choices[0].delta;
      answer.append(reasoning_content ?? "", content ?? "");
      log.scrollTop = log.scrollHeight;
    }
    messages.push(question, { role: "assistant", content: answer.textContent });
  } catch (error) {
    log.append(element("p", { class: "error" }, error.message));
  }
  send.disabled = false;
};

poll();
