// Requests to the server that served this page.

import { byId } from "./dom.js";

const KEY = "forerun.key";
let key = "";
let asking = null;
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // Storage is off: the key lasts until the page is left.
}

/** Resolves to whether a key was given. Requests that are refused together share one question. */
function askForKey() {
  const [dialog, input] = [byId("key-dialog"), byId("key")];
  asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !key;
    byId("key-cancel").onclick = () => dialog.close();
    input.value = dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      if (dialog.returnValue !== "given") return resolve(false);
      key = input.value.trim();
      resolve(true);
      try {
        sessionStorage.setItem(KEY, key);
      } catch {
        // As above.
      }
    };
    dialog.showModal();
  });
  return asking;
}

const failure = ({ message, code }) => Object.assign(new Error(message), { code });

async function request(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Is forerun serve still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw failure({ message: `The server answered ${response.status}.`, ...body?.error });
    }
    if (!(await askForKey())) throw new Error("The server needs its API key.");
  }
}

export async function modelName() {
  return (await (await request("v1/models")).json()).data[0].id;
}

/** Yields the server-sent events of one answer. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}
