// The model that the server has now. It may be restarted with another at any time.

import { modelCard } from "./api.js";
import { byId, setText } from "./dom.js";
import { isNotified, notify, say, withdraw } from "./notice.js";

const POLL_MS = 3000;
const LOCKED_POLL_MS = 30_000; // the server counts each refused key as an error

let card = null; // the last answer of /v1/models
let locked = false;
let lost = false; // whether the last look failed
const listeners = [];

export const currentModel = () => card;
export const watchModel = (listener) => listeners.push(listener);
export const shortName = (id) => id.split("/").pop();

/** The most tokens that a prompt and its answer can have together. */
export const roomOf = (model) => model.max_total_tokens ?? model.max_model_len;

/** Whether the server takes this value of `speculate`, as far as is known. */
export const canGuess = (way) => card?.speculate?.includes(way) ?? true;

function found(model) {
  const [before, name] = [card, shortName(model.id)];
  const context = `${roomOf(model).toLocaleString("en")} tokens`;
  if (lost) withdraw("attempt");
  [card, locked, lost] = [model, false, false];
  withdraw("server");
  setText(Object.assign(byId("model"), { title: model.id }), name);
  setText(Object.assign(byId("context"), { className: "" }), context);
  if (JSON.stringify(before) === JSON.stringify(model)) return;
  if (before) say(`The server now runs ${name}, with a context of ${context}.`);
  for (const listener of listeners) listener();
}

function missed(error) {
  const needsKey = error.status === 401;
  setText(Object.assign(byId("context"), { className: "error" }), needsKey ? "Needs a key" : "Offline");
  if (needsKey && !locked) notify("server", error.message, "Enter key", connect);
  [locked, lost] = [needsKey, true];
}

/** Asks the server for its model, and returns the card. */
export async function refreshModel(options) {
  try {
    found(await modelCard(options));
    return card;
  } catch (error) {
    if (options.signal?.reason?.name !== "AbortError") missed(error);
    throw error;
  }
}

function connect() {
  locked = false;
  return refreshModel({}).catch((error) => {
    if (!isNotified("server")) notify("server", error.message, "Try again", connect);
  });
}

/** It never asks for the key: a dialog that came unasked would catch what is being typed. */
async function look() {
  if (document.hidden || byId("key-dialog").open) return;
  await refreshModel({ asks: false, signal: AbortSignal.timeout(20_000) }).catch(() => {});
}

export async function followServer() {
  addEventListener("focus", look);
  document.addEventListener("visibilitychange", look);
  for (await connect(); ; await look()) {
    await new Promise((resume) => setTimeout(resume, locked ? LOCKED_POLL_MS : POLL_MS));
  }
}
