// What the browser keeps. Every later release must read version 1.
//
// "forerun.chat.ID" holds one conversation, so that two tabs never overwrite each other's others:
//   { version, id, updated, system, settings, dropped, turns: [{ user, answer }] }
// `dropped` counts the oldest turns that are no longer sent. An answer is
//   { content, reasoning, guessed: { content, reasoning }, finish, error?, timings?, seed? }
// where `guessed` has the [start, end) offsets of the text that was guessed ahead.
// "forerun.preferences" holds { version, theme, tint }.

import { notify } from "./dom.js";

const VERSION = 1;
const CHAT = "forerun.chat.";
const PREFERENCES = "forerun.preferences";

export function newChat({ system = "", settings = {} } = {}) {
  const id = Array.from(crypto.getRandomValues(new Uint32Array(2)), (n) => n.toString(36)).join("");
  return { version: VERSION, id, updated: Date.now(), system, settings, dropped: 0, turns: [] };
}

export function newAnswer() {
  // It counts as stopped until it ends, which is true if the tab is closed first.
  return { content: "", reasoning: "", guessed: { content: [], reasoning: [] }, finish: "stopped" };
}

function read(key) {
  try {
    const value = JSON.parse(localStorage.getItem(key));
    return value?.version === VERSION ? value : null;
  } catch {
    return null;
  }
}

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    notify("This could not be saved: the browser's storage is full or off. Delete some conversations, or export this one.");
  }
}

const allOf = (type, ...values) => values.every((value) => typeof value === type);
const isRanges = (ranges) => Array.isArray(ranges) && ranges.every(Array.isArray);

function isTurn(turn) {
  const { content, reasoning, guessed, timings: t } = turn?.answer ?? {};
  return (
    allOf("string", turn?.user, content, reasoning) &&
    [guessed?.content, guessed?.reasoning].every(isRanges) &&
    (!t || allOf("number", t.queue_ms, t.prefill_ms, t.decode_ms, t.ttft_ms, t.decode_tps ?? 0))
  );
}

function readChat(key) {
  const chat = read(key);
  const sound =
    chat?.settings &&
    key === CHAT + chat.id &&
    allOf("string", chat.system) &&
    allOf("number", chat.updated, chat.dropped) &&
    Array.isArray(chat.turns) &&
    chat.turns.every(isTurn);
  return sound ? chat : null;
}

/** A map from id to conversation. What cannot be read is left as it is. */
export function loadChats() {
  let keys = [];
  try {
    keys = Object.keys(localStorage).filter((key) => key.startsWith(CHAT));
  } catch {
    // Storage is off; the first write says so.
  }
  const chats = keys.map(readChat).filter(Boolean);
  if (chats.length < keys.length) {
    notify("Some conversations are damaged or from a newer Forerun. They are kept, but not shown.");
  }
  return new Map(chats.map((chat) => [chat.id, chat]));
}

export function saveChat(chat) {
  write(CHAT + chat.id, chat);
}

export function deleteChat(chat) {
  try {
    localStorage.removeItem(CHAT + chat.id);
  } catch {
    // Storage is off, so it was never kept.
  }
}

/** Calls `changed(id, chat)` for what other tabs save; `chat` is null if they deleted it. */
export function watchChats(changed) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(CHAT)) changed(key.slice(CHAT.length), readChat(key));
  });
}

export function loadPreferences() {
  return { version: VERSION, theme: "system", tint: false, ...read(PREFERENCES) };
}

export function savePreferences(changes) {
  write(PREFERENCES, { ...loadPreferences(), ...changes });
}
