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

/** `status` is the response's, and is absent if the failure was not a refusal. */
const failure = ({ message, code }, status) => Object.assign(new Error(message), { code, status });

/** With `asks` false, a refused key is a failure and not a question. */
async function request(path, { body, signal, asks = true }) {
  for (;;) {
    const [used, headers] = [key, key ? { Authorization: `Bearer ${key}` } : {}];
    if (body) headers["Content-Type"] = "application/json";
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await fetch(path, options).catch(() => {
      throw new Error("The server cannot be reached. Is forerun serve still running?");
    });
    if (response.ok) return response;
    const { status } = response;
    if (status !== 401) {
      const body = await response.json().catch(() => null);
      throw failure({ message: `The server answered ${status}.`, ...body?.error }, status);
    }
    if (used === key && !(asks && (await askForKey()))) {
      throw failure({ message: "The server needs its API key." }, status);
    }
  }
}

async function requestJson(path, options) {
  return (await request(path, options)).json().catch(() => {
    throw new Error("The server's reply could not be read. Is forerun serve still running?");
  });
}

export const listModels = async (options) => (await requestJson("v1/models", options)).data;
export const serverStatus = (options) => requestJson("status", options);

/** Resolves to { count, max_model_len }. Like a request for an answer, it loads the model. */
export const tokenize = (body, signal) => requestJson("tokenize", { body, signal });

/** Whether the server refused a request for its size, in tokens or in bytes. */
export const isTooLong = (error) => error.status === 413 || error.code === "context_length_exceeded";

/** A stream that has had to wait has sent its status already, and so refuses in an event. */
function streamFailure(error) {
  const isRefusal = error.type === "invalid_request_error" && error.code !== "model_not_found";
  return failure(error, isRefusal ? 400 : undefined);
}

/** Yields the server-sent events of one answer. Comments, which keep it alive, are skipped. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", { body: { ...body, stream: true }, signal });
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
      if (event.error) throw streamFailure(event.error);
      yield event;
    }
  }
}
