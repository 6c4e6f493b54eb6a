// The form for the pools' bounds.

import { call, Refusal, typedKey } from "./calls.js";
import { byId, say } from "./dom.js";

const PATIENCE_MS = 10_000;
const form = byId("sizes");
const inputs = [...form.querySelectorAll("input")];
const edited = new Set(); // these keep what is being typed, and only these are sent

function mode(settings, role) {
  const least = settings[`${role}.min_replicas`];
  const most = settings[`${role}.max_replicas`];
  return least === most ? `is fixed at ${least}` : `autoscales from ${least} to ${most}`;
}

export function showSettings({ settings }) {
  for (const role of ["prefill", "decode"]) say(byId(`${role}-mode`), mode(settings, role));
  for (const input of inputs.filter((each) => !edited.has(each))) {
    const value = settings[input.name];
    if (input.type === "checkbox") input.checked = value;
    else if (input.valueAsNumber !== value) input.value = value;
  }
}

function explain(error) {
  if (!(error instanceof Refusal)) return "The server did not answer, so the change may or may not have been made.";
  if (error.status !== 401) return `Nothing has changed. ${error.message}`;
  return `Nothing has changed: ${typedKey("admin") ? "the admin key is wrong" : "this needs the admin key"}.`;
}

form.oninput = (event) => edited.add(event.target);

form.onsubmit = async (event) => {
  event.preventDefault();
  const result = byId("sizes-result");
  if (!edited.size) return say(result, "Nothing has been edited.");
  const changes = [...edited].map((input) => [input.name, input.type === "checkbox" ? input.checked : input.valueAsNumber]);
  say(result, "Applying…");
  try {
    const options = { body: Object.fromEntries(changes), signal: AbortSignal.timeout(PATIENCE_MS) };
    const config = await (await call("PATCH", "v1/cluster/config", options)).json();
    const { settings } = config;
    edited.clear();
    showSettings(config);
    const pools = settings.strict_pools ? "strict" : "flexible";
    say(result, `Applied. Prefill ${mode(settings, "prefill")}, decode ${mode(settings, "decode")}, and the pools are ${pools}.`, "good");
  } catch (error) {
    say(result, explain(error), "bad");
  }
};
