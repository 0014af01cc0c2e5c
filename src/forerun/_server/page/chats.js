// Conversations, as their records make them up.
//
// A chat is { id, title, updated, tree, model, settings }, and is replaced whenever a record changes.
// `settings` has the system prompt as `system`, and the rest under their names in a request.
// `model` is the id that was chosen for it, or else that of the model that last answered in it.

import { draft, dropDraft, keepDraft, takeUpDrafts } from "./drafts.js";
import { newId, stamp } from "./ids.js";
import { recall, remember } from "./storage.js";
import * as store from "./store.js";
import { Tree } from "./tree.js";

export const NEW = ""; // the id of the conversation that has not begun, which has only drafts
export const BEAT_MS = 2000; // how often a tab renews `running` in an answer that it is writing

export const ownTurns = new Set(); // the ids of the turns that this tab is answering

/** A tab that crashed leaves `running` behind, so it counts only while it is recent. */
export const isRunning = ({ id, answer }) =>
  ownTurns.has(id) || Math.abs(Date.now() - answer.running) < 4 * BEAT_MS;

const made = new Map(); // from an id to its chat, or to null if it has no turns
const listeners = [];

/** Calls `listener(id)` when a chat may have changed. */
export const watchChats = (listener) => listeners.push(listener);

function outdate(id) {
  made.delete(id);
  for (const listener of listeners) listener(id);
}

/** A finished answer counts first: an edit has the model of the answer that it was made from. */
function lastWriter(turns) {
  const answers = turns.toSorted((a, b) => b.created - a.created).map(({ answer }) => answer);
  return (answers.find(({ model, timings }) => model && timings) ?? answers.find(({ model }) => model))?.model;
}

function titleOf({ user, files = [] }) {
  const text = user.trim() || files.map(({ name }) => name).join(", ");
  return [...text.slice(0, 1000).replace(/\s+/g, " ")].slice(0, 80).join(""); // never half an emoji
}

function make(id) {
  const turns = Array.from(store.records(id, "turn"), ([id, turn]) => ({ ...turn, id }));
  const tree = new Tree(turns, isRunning);
  if (!tree.first) return null;
  const values = Array.from(store.records(id, "setting"), ([name, { value }]) => [name, value]);
  const { model: chosen, ...settings } = Object.fromEntries(values.filter(([, value]) => (value ?? "") !== ""));
  const model = chosen ?? lastWriter(turns);
  const title = titleOf(tree.first);
  return { id, title, updated: tree.updated, tree, model: model && String(model), settings, live: turns.some(isRunning) };
}

export function chatOf(id) {
  if (!made.has(id)) made.set(id, make(id));
  return made.get(id);
}

/** The attachments of all of a chat's versions and drafts. */
export function allFilesOf(id) {
  return ["turn", "draft"].flatMap((kind) => [...store.records(id, kind).values()]).flatMap(({ files = [] }) => files);
}

export function newestFirst() {
  return store.chatIds().map(chatOf).filter(Boolean).sort((a, b) => b.updated - a.updated);
}

export function settingsOf(id) {
  if (id !== NEW) return chatOf(id)?.settings ?? {};
  return draft(NEW, "settings") ?? recall("inherited") ?? newestFirst()[0]?.settings ?? {};
}

/** What a new conversation in this tab starts with, unless its own settings have been touched. */
export const inherit = (settings) => remember("inherited", settings);

/** Only a fresh tab takes up settings that were left for a new chat: a used one has its own. */
export function takeUpSettings() {
  if (!recall("inherited")) takeUpDrafts(NEW, (slot) => slot === "settings");
}

/** A value of null leaves the choice to the server. */
export function changeSetting(id, name, value) {
  if (id === NEW) {
    const { [name]: _, ...others } = settingsOf(NEW);
    return keepDraft(NEW, "settings", value === null ? others : { ...others, [name]: value });
  }
  store.adopt(id);
  store.write(id, "setting", name, { value });
}

/** Gives the new conversation an id of its own, which is returned, and its settings. */
export function begin() {
  const [id, settings] = [newId(), settingsOf(NEW)];
  for (const [name, value] of Object.entries(settings)) changeSetting(id, name, value);
  inherit(settings);
  dropDraft(NEW, "settings");
  return id;
}

export function newTurn(parent, { user, files }, answer = {}) {
  const guessed = { content: [], reasoning: [] };
  // It counts as stopped until it ends, which is true if the tab is closed first.
  answer = { content: "", reasoning: "", guessed, finish: "stopped", ...answer };
  return { id: newId(), parent, created: stamp(), user, files, answer };
}

export const saveTurn = (chat, { id, ...turn }) => store.write(chat, "turn", id, turn);

export function addTurn(chat, turn) {
  store.adopt(chat);
  saveTurn(chat, turn);
}

/** The version that a conversation opens at: the one last chosen, unless a turn is newer. */
export function chosenTurn(id) {
  const shown = store.records(id, "shown").get("");
  return shown?.at > chatOf(id)?.updated ? shown.turn : null;
}

export const chooseTurn = (id, turn) => store.write(id, "shown", "", { turn });

store.watch(({ chat }) => outdate(chat));
setInterval(() => [...made.values()].forEach((chat) => chat?.live && outdate(chat.id)), BEAT_MS);
