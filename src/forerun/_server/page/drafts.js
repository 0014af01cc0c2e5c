// What has been typed or attached and not yet sent.
//
// A draft fills a slot of a chat: the message box, an open edit, or a new chat's settings. Tabs may
// type in one slot at once, so it can have several drafts, of which each tab holds at most one.

import { filesKey } from "./attachments.js";
import { newId } from "./ids.js";
import { recall, remember } from "./storage.js";
import * as store from "./store.js";

// From "CHAT/SLOT" to { name, typed }. `typed` is false if this tab only shows the draft.
const held = new Map(recall("drafts") ?? []);
const written = new Set(); // names made since the page loaded: no other tab writes to them
const copies = new Map(); // from a name to a draft that is erased, but that this tab still shows

function hold(chat, slot, holding) {
  if (holding) held.set(`${chat}/${slot}`, holding);
  else held.delete(`${chat}/${slot}`);
  remember("drafts", [...held]);
}

const holding = (chat, slot) => held.get(`${chat}/${slot}`);
const oldestFirst = (chat) => [...store.records(chat, "draft")].sort(([, a], [, b]) => a.at - b.at);

const recordOf = (chat, name) => store.records(chat, "draft").get(name) ?? copies.get(name);

const heldRecord = (chat, slot) => recordOf(chat, holding(chat, slot)?.name);

/** The value that this tab has in a slot, or undefined. */
export const draft = (chat, slot) => heldRecord(chat, slot)?.value;
export const draftFiles = (chat, slot) => heldRecord(chat, slot)?.files ?? [];

/** [chat, name, record] for each draft that this tab has. */
function allHeld() {
  const all = Array.from(held, ([place, { name }]) => {
    const chat = place.slice(0, place.lastIndexOf("/"));
    return [chat, name, recordOf(chat, name)];
  });
  return all.filter(([chat, , record]) => record && !store.isDeleted(chat));
}

export const heldDrafts = () => allHeld().map(([, , record]) => record);

/** Fills this tab's empty slots, of those that are `wanted`, with the newest drafts left in them. */
export function takeUpDrafts(chat, wanted) {
  for (const [name, { slot }] of oldestFirst(chat).reverse()) {
    if (wanted(slot) && draft(chat, slot) === undefined) hold(chat, slot, { name, typed: false });
  }
}

export function keepDraft(chat, slot, value, files = draftFiles(chat, slot)) {
  const before = holding(chat, slot)?.name;
  const name = written.has(before) ? before : newId();
  written.add(name);
  hold(chat, slot, { name, typed: true });
  const saved = store.write(chat, "draft", name, { slot, value, files });
  if (saved && before && before !== name) store.erase(chat, "draft", before);
}

/** Like keepDraft, but an empty message is no draft. */
export function keepMessage(chat, slot, text, files = draftFiles(chat, slot)) {
  if (text || files.length) keepDraft(chat, slot, text, files);
  else dropDraft(chat, slot);
}

/** Like keepDraft, but the draft that was held stays as another. */
export function addDraft(chat, slot, value, files) {
  hold(chat, slot, null);
  keepDraft(chat, slot, value, files);
}

export function dropDraft(chat, slot) {
  const name = holding(chat, slot)?.name;
  hold(chat, slot, null);
  if (name) store.erase(chat, "draft", name);
}

/** The name of the slot's next draft that differs. Asking again and again goes round them. */
export function otherDraft(chat, slot) {
  const [all, shown] = [oldestFirst(chat), heldRecord(chat, slot)];
  const after = all.findIndex(([name]) => name === holding(chat, slot)?.name) + 1;
  const round = [...all.slice(after), ...all.slice(0, after)];
  const differs = ({ value, files }) => value !== shown?.value || filesKey(files) !== filesKey(shown.files);
  return round.find(([, other]) => other.slot === slot && differs(other))?.[0];
}

export const switchDraft = (chat, slot, name) => hold(chat, slot, { name, typed: false });

function wasSent({ slot, value, files, at }) {
  const turns = store.chatIds().flatMap((chat) => [...store.records(chat, "turn").values()]);
  const says = (turn) =>
    slot.startsWith("answer.")
      ? turn.answer.content === value
      : turn.user === value && filesKey(turn.files) === filesKey(files);
  return turns.some((turn) => turn.created >= at && says(turn));
}

/**
 * Keeps a draft that another tab has typed over or discarded. One that was typed here is stored
 * again. One that was only shown stays in this tab alone, or no tab could ever be rid of it.
 */
function rescue(chat, name, record) {
  const mine = holding(chat, record.slot);
  if (mine?.name !== name || store.records(chat, "draft").has(name) || wasSent(record)) return;
  if (mine.typed) addDraft(chat, record.slot, record.value, record.files);
  else copies.set(name, record);
}

store.watch(({ chat, kind, name, before, foreign }) => {
  if (kind === "draft" && foreign && before) rescue(chat, name, before);
});

// A tab hears of no change while it shows another site.
addEventListener("pagehide", () => remember("drafts-left", allHeld()));
for (const left of recall("drafts-left") ?? []) rescue(...left);
