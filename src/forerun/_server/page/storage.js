// The browser's storage, as JSON values. A value that does not fit stays in this tab, where it
// reads as if it were stored, and is written as soon as there is space.

import { notify, withdraw } from "./notice.js";

const PREFIX = "forerun.";

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** Runs something that throws if storage is full or off, and gives `otherwise` then. */
function attempt(action, otherwise = null) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

/** These two are for what belongs to this tab alone and has to outlast a reload. */
export const recall = (name) => parsed(attempt(() => sessionStorage.getItem(PREFIX + name)));
export function remember(name, value) {
  attempt(() => sessionStorage.setItem(PREFIX + name, JSON.stringify(value)));
}

const stored = new Map(); // from a key to { text, value }, as last seen
const unsaved = new Map(recall("unsaved") ?? []); // from a key to its value
const listeners = [];

/** Undefined if there is none, and null if it is not JSON. */
export const get = (key) => unsaved.get(key) ?? stored.get(key)?.value;
export const keys = () => [...new Set([...stored.keys(), ...unsaved.keys()])];

/** Calls `listener(key, before, foreign)` after each change; `foreign` means by another tab. */
export const watch = (listener) => listeners.push(listener);
const announce = (...change) => listeners.forEach((listener) => listener(...change));

function save(key, value) {
  const text = JSON.stringify(value);
  if (!attempt(() => localStorage.setItem(key, text) ?? true)) return false;
  stored.set(key, { text, value });
  unsaved.delete(key);
  return true;
}

let warned = false;
function warnOfUnsaved() {
  if (unsaved.size || warned) remember("unsaved", [...unsaved]);
  if (!unsaved.size) withdraw("storage");
  else if (!warned) {
    const advice = "Delete some conversations, or export this one, before you close this tab.";
    notify("storage", `This could not be saved: the browser's storage is full or off. ${advice}`);
  }
  warned = unsaved.size > 0;
}

function saveUnsaved() {
  for (const [key, value] of unsaved) save(key, value);
  warnOfUnsaved();
}

/** Returns whether the value reached the storage. */
export function put(key, value) {
  const before = get(key);
  if (!save(key, value)) unsaved.set(key, value);
  warnOfUnsaved();
  announce(key, before, false);
  return !unsaved.has(key);
}

export function remove(...gone) {
  const changes = gone.map((key) => [key, get(key), false]);
  for (const key of gone) {
    attempt(() => localStorage.removeItem(key));
    stored.delete(key);
    unsaved.delete(key);
  }
  saveUnsaved();
  for (const change of changes) announce(...change);
}

/** Stores all of these [key, value] pairs or none. They take the place of `spare` if they must. */
export function putCopies(entries, spare) {
  const saveAll = () => {
    if (entries.every(([key, value]) => save(key, value))) return true;
    for (const [key] of entries) {
      attempt(() => localStorage.removeItem(key));
      stored.delete(key);
    }
    return false;
  };
  if (!saveAll()) {
    const before = get(spare);
    attempt(() => localStorage.removeItem(spare));
    stored.delete(spare);
    if (!saveAll()) return void put(spare, before);
  }
  for (const [key] of entries) announce(key, undefined, false);
}

function reread(wanted) {
  const changes = [];
  for (const key of wanted.filter((key) => key.startsWith(PREFIX))) {
    const text = attempt(() => localStorage.getItem(key));
    if (text === (stored.get(key)?.text ?? null)) continue;
    changes.push([key, get(key), true]);
    if (text === null) stored.delete(key);
    else stored.set(key, { text, value: parsed(text) });
    if (stored.get(key)?.value?.at > unsaved.get(key)?.at) unsaved.delete(key);
  }
  for (const change of changes) announce(...change);
  saveUnsaved();
}

/** Catches up with other tabs. A tab that was asleep may have missed their events. */
export function sync() {
  reread([...new Set([...stored.keys(), ...attempt(() => Object.keys(localStorage), [])])]);
}

addEventListener("storage", ({ key }) => (key === null ? sync() : reread([key])));
addEventListener("pageshow", sync);
document.addEventListener("visibilitychange", sync);
addEventListener("beforeunload", (event) => {
  saveUnsaved();
  if (unsaved.size) event.preventDefault();
});
sync();
