// The models that the server has now. It may be restarted with others at any time.
//
// A model is its card in /v1/models. Of one that is not loaded, the card may lack the room and the
// ways of guessing. Nothing here but `loaded` makes the server load one.

import { listModels, serverStatus, tokenize } from "./api.js";
import { byId } from "./dom.js";
import { isNotified, notify, withdraw } from "./notice.js";

const POLL_MS = 3000;
const LOADING_POLL_MS = 1000;
const LOCKED_POLL_MS = 30_000; // the server counts each refused key as an error

// `models` are those that may chat, with the default first, or null until the server has answered.
// `encoders` are the others. `starting` is what the server is doing until it is ready. `trouble` is
// "key" or "offline" if the last look failed.
export const server = { models: null, encoders: [], starting: null, trouble: null };

const listeners = [];
const awaited = []; // the ids of the models that this tab has asked the server to load
let [looks, latest] = [0, 0]; // how many looks have begun, and the latest that has ended
let namesakes = new Map(); // from a short name to the models that have it
let locked = false; // whether the reader has been told that the key is refused

const shortName = (id) => id.split("/").pop();

export const watchServer = (listener) => listeners.push(listener);
export const hasSeveral = () => server.models?.length > 1;
export const listed = (id) => server.models?.find((model) => model.id === id);

/** A model's id without its owner, unless another model would then have the same name. */
export function nameOf(id) {
  return namesakes.get(shortName(id))?.some((other) => other.id !== id) ? id : shortName(id);
}

/** The most tokens that a prompt and its answer can have together, if that is known. */
export const roomOf = (model) => model.max_total_tokens ?? model.max_model_len;

/** Whether a model has this capability, as far as is known. */
export const can = (model, capability) => model?.capabilities?.includes(capability) ?? true;

/** Why there is nobody to talk to, or "". */
export function lackOfModels() {
  if (server.models?.length !== 0) return "";
  if (!server.encoders.length) return "The server has no model. forerun pull fetches one.";
  const useOf = (model) =>
    can(model, "embedding") ? "turns texts into vectors, at /v1/embeddings" : "ranks documents, at /v1/rerank";
  const uses = server.encoders.slice(0, 3).map((model) => `${nameOf(model.id)} ${useOf(model)}.`);
  return `The server has no model that can chat. ${uses.join(" ")} Add a chat model with forerun serve -m.`;
}

/** Whether a model takes this value of `speculate`, as far as is known. */
export const canGuess = (model, way) => model?.speculate?.includes(way) ?? true;

/** "unloaded", "waiting", "loading" or "loaded". It does not lag behind this tab's own requests. */
export function stateOf({ id, status = "loaded" }) {
  return status === "unloaded" && awaited.includes(id) ? "loading" : status;
}

const announce = () => listeners.forEach((listener) => listener());

function update(changes) {
  const before = JSON.stringify(server);
  if (JSON.stringify(Object.assign(server, changes)) !== before) announce();
}

function found(cards, starting) {
  const [models, encoders] = [true, false].map((chats) => cards.filter((card) => can(card, "completion") === chats));
  if (server.trouble) withdraw("attempt");
  withdraw("server");
  [namesakes, locked] = [Map.groupBy(models, ({ id }) => shortName(id)), false];
  update({ models, encoders, starting, trouble: null });
}

function missed(error) {
  const needsKey = error.status === 401;
  if (needsKey && !locked) notify("server", error.message, "Enter key", connect);
  locked = needsKey;
  update({ starting: null, trouble: needsKey ? "key" : "offline" });
}

/** Brings `server` up to date. A slow reply does not undo a later one. */
export async function refreshServer(options) {
  const look = ++looks;
  try {
    const models = await listModels(options);
    const { starting } = await serverStatus(options);
    if (look > latest || server.trouble) found(models, starting);
  } catch (error) {
    if (options.signal?.reason?.name === "AbortError") throw error;
    if (look > latest) missed(error);
    throw error;
  }
  latest = Math.max(latest, look);
}

/** Has the server load a model if need be, and resolves to its card as it then is. */
export async function loaded(model, signal) {
  if (stateOf(model) === "loaded") return model;
  awaited.push(model.id);
  announce();
  try {
    const { max_model_len } = await tokenize({ model: model.id, prompt: "" }, signal);
    await refreshServer({ signal });
    const card = listed(model.id) ?? model; // which may have been unloaded again already
    return { ...card, max_model_len: card.max_model_len ?? max_model_len };
  } finally {
    awaited.splice(awaited.indexOf(model.id), 1);
    announce();
    look();
  }
}

function connect() {
  locked = false;
  return refreshServer({}).catch((error) => {
    if (!isNotified("server")) notify("server", error.message, "Try again", connect);
  });
}

/** It never asks for the key: a dialog that came unasked would catch what is being typed. */
async function look() {
  if (document.hidden || byId("key-dialog").open) return;
  await refreshServer({ asks: false, signal: AbortSignal.timeout(20_000) }).catch(() => {});
}

function pause() {
  if (server.trouble) return locked ? LOCKED_POLL_MS : POLL_MS;
  const isBusy = server.models?.some((model) => ["waiting", "loading"].includes(stateOf(model)));
  return server.starting || isBusy ? LOADING_POLL_MS : POLL_MS;
}

export async function followServer() {
  addEventListener("focus", look);
  document.addEventListener("visibilitychange", look);
  for (await connect(); ; await look()) await new Promise((resume) => setTimeout(resume, pause()));
}
