// A chat, to try the cluster with.

import { call, Refusal } from "./calls.js";
import { byId, element, say } from "./dom.js";

const AT_THE_END_PX = 4;
const form = byId("chat");
const log = byId("conversation");
let messages = [];
let answering = null;

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The stream was cut.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice(event.indexOf("data: ") + "data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(500, chunk.error.message);
      yield chunk;
    }
  }
}

// The conversation follows what is added, unless the user has scrolled up.
function following(add) {
  const wasAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight <= AT_THE_END_PX;
  add();
  if (wasAtTheEnd) log.scrollTop = log.scrollHeight;
}

const addNote = (text) => following(() => log.append(element("p", { class: "note" }, text)));

function setAnswering(controller) {
  const hasFocus = form.contains(document.activeElement); // a button loses it as it is hidden
  answering = controller;
  form.send.hidden = Boolean(controller);
  form.stop.hidden = !controller;
  if (hasFocus) form.message.focus({ preventScroll: true });
}

async function ask(content, signal) {
  const history = messages; // a new chat replaces the list
  const question = { role: "user", content };
  const asked = element("p", { class: "user" }, content);
  const reasoning = element("p", { class: "reasoning" });
  const answer = element("p", { class: "assistant" });
  log.append(asked, reasoning, answer);
  log.scrollTop = log.scrollHeight;
  try {
    const body = { messages: [...history, question], stream: true };
    for await (const { choices } of chunks(await call("POST", "v1/chat/completions", { body, signal }))) {
      const { delta, finish_reason } = choices[0];
      following(() => {
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        if (delta.content) answer.append(delta.content);
      });
      if (finish_reason === "length") addNote("Cut here: the answer has reached the server's limit on its length.");
    }
  } catch (error) {
    if (history !== messages) return;
    if (!signal.aborted) {
      say(byId("chat-error"), error instanceof Refusal ? error.message : "The connection to the server was lost.", "bad");
      form.message.value ||= content;
      if (answer.textContent || reasoning.textContent) return addNote("This answer broke off, and is not part of the chat.");
      return [asked, reasoning, answer].forEach((each) => each.remove());
    }
    addNote("Stopped.");
  }
  history.push(question, { role: "assistant", content: answer.textContent });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (answering) return;
  const content = form.message.value;
  form.message.value = "";
  say(byId("chat-error"), "");
  setAnswering(new AbortController());
  await ask(content, answering.signal);
  setAnswering(null);
};

form.stop.onclick = () => answering.abort();

form.clear.onclick = () => {
  messages = [];
  answering?.abort();
  log.replaceChildren();
  say(byId("chat-error"), "");
  form.message.focus();
};
