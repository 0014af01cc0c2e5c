// The records of conversations, which docs/page.md describes.
//
// Each turn, setting and draft has a key of its own, and only the tab that began a turn writes it.
// Tabs therefore need no lock, and none can overwrite another's work.

import { isAttachment } from "./attachments.js";
import { OLD_PREFIX, isOldChat, isTurn, upgraded } from "./format1.js";
import { stamp } from "./ids.js";
import * as storage from "./storage.js";

const VERSION = 2;
const WITH_FILES = 3; // a page that knows no attachments leaves such a record alone, and so whole
const KEY = /^forerun\.2\/(.*)\/(\w+)\/([^/]*)$/;
const ANY_FORMAT = /^forerun\.(chat\.|\d+\/)/;
const MARK_LIFE_MS = 30 * 24 * 3600 * 1000; // for the mark of a deleted conversation

const keyOf = (chat, kind, name = "") => `forerun.${VERSION}/${chat}/${kind}/${name}`;

/** [chat, kind, name], or an empty list for a key that is no conversation's. */
function partsOf(key) {
  if (key.startsWith(OLD_PREFIX)) return [key.slice(OLD_PREFIX.length), "old", ""];
  return KEY.exec(key)?.slice(1) ?? [];
}

const SHAPES = {
  turn: (record) => isTurn(record) && Number.isFinite(record.created),
  setting: ({ value }) => value === null || ["string", "number"].includes(typeof value),
  draft: ({ slot, value }) => typeof slot === "string" && value !== undefined && value !== null,
  shown: ({ turn }) => typeof turn === "string",
  deleted: () => true,
};

function isReadable(key) {
  const [[chat, kind], record] = [partsOf(key), storage.get(key)];
  if (kind === "old") return isOldChat(chat, record);
  const { version, files } = record ?? {};
  const hasFiles = Array.isArray(files) && files.every(isAttachment);
  const isKnown = version === WITH_FILES ? hasFiles : version === VERSION && files === undefined;
  return isKnown && Object.hasOwn(SHAPES, kind) && SHAPES[kind](record);
}

const index = new Map(); // from a chat's id to the Set of its readable keys
const bins = new Map(); // from a chat's id to a Map of what was deleted, for Undo
const upgrades = new WeakMap(); // from a chat in format 1 to its records
const listeners = [];

function entryOf(map, key, Kind) {
  if (!map.has(key)) map.set(key, new Kind());
  return map.get(key);
}

function oldRecords(chat) {
  if (!index.get(chat)?.has(OLD_PREFIX + chat)) return [];
  const old = storage.get(OLD_PREFIX + chat);
  if (!old) return [];
  if (!upgrades.has(old)) upgrades.set(old, upgraded(old));
  return upgrades.get(old);
}

export const chatIds = () => [...index.keys()];
export const isDeleted = (chat) => storage.get(keyOf(chat, "deleted")) !== undefined;
export const hasUnreadable = () => storage.keys().some((k) => ANY_FORMAT.test(k) && !isReadable(k));

/** Calls `listener({ chat, kind, name, before, foreign })` after each change. */
export const watch = (listener) => listeners.push(listener);

/** A Map from name to record. A chat in format 1 is read where it lies, under any newer records. */
export function records(chat, kind) {
  const found = new Map();
  if (isDeleted(chat)) return found;
  for (const [of, name, fields] of oldRecords(chat)) if (of === kind) found.set(name, fields);
  const prefix = keyOf(chat, kind);
  for (const key of index.get(chat) ?? []) {
    const record = key.startsWith(prefix) && storage.get(key);
    if (record) found.set(key.slice(prefix.length), record);
  }
  return found;
}

/** Returns whether the record reached the storage. */
export function write(chat, kind, name, { files, ...fields }) {
  const form = files?.length ? { files, version: WITH_FILES } : { version: VERSION };
  const [key, record] = [keyOf(chat, kind, name), { ...fields, ...form, at: stamp() }];
  if (!isDeleted(chat)) return storage.put(key, record);
  entryOf(bins, chat, Map).set(key, record);
  return false;
}

export const erase = (chat, kind, name) => storage.remove(keyOf(chat, kind, name));

/** Copies a chat in format 1 before it is added to, out of the reach of an old page's tab. */
export function adopt(chat) {
  const copies = oldRecords(chat)
    .map(([kind, name, fields]) => [keyOf(chat, kind, name), { ...fields, version: VERSION, at: 0 }])
    .filter(([key]) => storage.get(key) === undefined);
  if (copies.length) storage.putCopies(copies, OLD_PREFIX + chat);
}

function sweep(chat) {
  const keys = [...(index.get(chat) ?? [])].filter((key) => key !== keyOf(chat, "deleted"));
  if (keys.length) storage.remove(...keys);
}

/** The mark that is left tells other tabs to write no more of it. */
export function deleteChat(chat) {
  storage.sync();
  storage.put(keyOf(chat, "deleted"), { version: VERSION, at: stamp() });
}

function unpackBin(chat, wanted) {
  const bin = bins.get(chat) ?? [];
  bins.delete(chat);
  for (const [key, record] of bin) {
    const present = storage.get(key);
    if (wanted(key) && (!present || record.at > present.at)) storage.put(key, record);
  }
}

export function restoreChat(chat) {
  unpackBin(chat, () => true);
  erase(chat, "deleted");
}

function note(key) {
  const [chat] = partsOf(key);
  if (chat !== undefined) entryOf(index, chat, Set)[isReadable(key) ? "add" : "delete"](key);
}

storage.watch((key, before, foreign) => {
  const [chat, kind, name] = partsOf(key);
  if (chat === undefined) return;
  note(key);
  if (kind !== "deleted") {
    // In a full storage the mark comes only after the records have gone.
    const lost = before && !storage.get(key) && (kind !== "draft" || isDeleted(chat));
    const bin = lost && entryOf(bins, chat, Map);
    if (bin && !(bin.get(key)?.at > before.at)) bin.set(key, before);
  } else if (isDeleted(chat)) sweep(chat);
  // Another tab's Undo. This one may have more, such as the end of an answer.
  else if (foreign && records(chat, "turn").size) unpackBin(chat, KEY.test.bind(KEY));
  for (const listener of listeners) listener({ chat, kind, name, before, foreign });
});

storage.keys().forEach(note);
for (const chat of chatIds().filter(isDeleted)) {
  sweep(chat);
  if (storage.get(keyOf(chat, "deleted"))?.at < Date.now() - MARK_LIFE_MS) erase(chat, "deleted");
}
