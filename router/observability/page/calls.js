// Calls to the ingress, with the keys that have been typed in.

import { byId } from "./dom.js";

export const typedKey = (kind) => byId(`${kind}-key`).value.trim();

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// The admin key goes only where it is of use. Each key has its own header, so a wrong one does not hide a right one.
export async function call(method, path, { body, signal } = {}) {
  const sendable = (key) => key.replace(/[^ -~]/g, "?"); // or fetch would fail as it does when the server is gone
  const headers = { "content-type": "application/json", "x-api-key": sendable(typedKey("api")) };
  if (path.startsWith("v1/cluster")) headers.authorization = `Bearer ${sendable(typedKey("admin"))}`;
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal, cache: "no-store" });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // a proxy's is no JSON
  throw new Refusal(response.status, refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}
