// The bytes of attachments. They are in IndexedDB, since localStorage would hold one photo at most.
//
// They are erased with the last record that names them. A tab keeps in memory what it has read or
// erased, and stores it again whenever a record names it, so Undo and other tabs need no lock.

import { dataUrlOf } from "./attachments.js";
import { heldDrafts } from "./drafts.js";
import { isNotified, notify, withdraw } from "./notice.js";
import * as storage from "./storage.js";

const STORE = "files";
const ORPHAN_LIFE_MS = 30 * 24 * 3600 * 1000; // a record that did not fit may still name one
const SPILL_BYTES = 2 << 20; // of sessionStorage, for what IndexedDB refuses

const blobs = new Map(); // from an id to its bytes
const reads = new Map(); // from an id to the promise of its bytes
const released = new Set(); // ids that a record of this tab's has stopped naming
let stored = new Set(); // the ids in the database, as last seen
let warned = new Set(); // those that did not fit
const channel = new BroadcastChannel("forerun.files");
const listeners = [];

/** Calls `listener` when bytes that were missing may have come. */
export const watchContents = (listener) => listeners.push(listener);

function announce() {
  reads.clear();
  for (const listener of listeners) listener();
}

/** Resolves to what `action(store)` returns, once its requests have all been carried out. */
function transact(mode, action) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("forerun", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE).createIndex("at", "at");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  }).then(
    (database) =>
      new Promise((resolve, reject) => {
        const transaction = database.transaction(STORE, mode);
        database.close(); // which waits for the transaction
        const result = action(transaction.objectStore(STORE));
        transaction.oncomplete = () => resolve(result);
        transaction.onabort = () => reject(transaction.error);
      }),
  );
}

function fetchInto(store, id) {
  store.get(id).onsuccess = ({ target: { result } }) => {
    if (!result?.bytes || blobs.has(id)) return;
    blobs.set(id, new Blob([result.bytes]));
    stored.add(id);
  };
}

/** Resolves to an attachment's bytes as a Blob, or to null if this browser no longer has them. */
export async function contentOf({ id, type }) {
  if (!blobs.has(id) && !reads.has(id)) {
    reads.set(id, transact("readonly", (store) => fetchInto(store, id)).catch(() => {}));
  }
  if (!blobs.has(id)) await reads.get(id);
  return blobs.get(id)?.slice(0, undefined, type) ?? null;
}

const idsIn = (record) => (Array.isArray(record?.files) ? record.files.map((file) => file?.id) : []);
const named = () => new Set([...storage.keys().map(storage.get), ...heldDrafts()].flatMap(idsIn));
const unsaved = () => [...named()].filter((id) => blobs.has(id) && !stored.has(id));

async function save(id) {
  const bytes = await blobs.get(id).arrayBuffer();
  await transact("readwrite", (store) => store.put({ bytes, at: Date.now() }, id));
  stored.add(id);
  channel.postMessage(null);
}

async function eraseReleased() {
  if (!released.size) return;
  storage.sync();
  const wanted = named();
  const ids = [...released].filter((id) => !wanted.has(id));
  released.clear();
  if (!ids.length) return;
  await transact("readwrite", (store) => {
    for (const id of ids) {
      fetchInto(store, id);
      store.delete(id);
    }
  });
  for (const id of ids) stored.delete(id);
  channel.postMessage(null);
}

/** What is small enough outlasts a reload in the tab's own storage. */
async function warnOfUnsaved() {
  const ids = unsaved();
  if (ids.length === warned.size && ids.every((id) => warned.has(id))) return;
  let left = SPILL_BYTES;
  const spilled = ids.filter((id) => blobs.get(id).size <= left && (left -= blobs.get(id).size) >= 0);
  const entryOf = async (id) => [id, (await dataUrlOf(blobs.get(id))).split(",")[1] ?? ""];
  storage.remember("files", await Promise.all(spilled.map(entryOf)));
  if (!ids.length) withdraw("files");
  else if (isNotified("files") || ids.some((id) => !warned.has(id))) {
    const leave = spilled.length < ids.length ? "close or reload" : "close";
    const advice = `Delete some conversations, or export this one, before you ${leave} this tab.`;
    notify("files", `An attachment could not be saved: the browser's storage is full or off. ${advice}`);
  }
  warned = new Set(ids);
}

async function settle() {
  try {
    await eraseReleased();
    stored = new Set((await transact("readonly", (store) => store.getAllKeys())).result);
  } catch {
    // Storage is off, so the bytes stay in memory.
  }
  for (const id of unsaved()) await save(id).catch(() => {});
  await warnOfUnsaved();
}

let [queue, queued] = [Promise.resolve(), false];
function settleSoon() {
  if (queued) return;
  queued = true;
  const next = () => {
    queued = false;
    return settle();
  };
  queue = queue.then(next, next);
}

/** Resolves once the bytes are stored or have been refused. A record may name them then. */
export async function keepContent({ id }, blob) {
  blobs.set(id, blob);
  await save(id).catch(() => {});
  announce();
}

async function eraseOrphans() {
  const old = IDBKeyRange.upperBound(Date.now() - ORPHAN_LIFE_MS);
  await transact("readwrite", (store) => {
    store.index("at").getAllKeys(old).onsuccess = ({ target: { result } }) => {
      const wanted = named();
      for (const id of result) if (!wanted.has(id)) store.delete(id);
    };
  });
  channel.postMessage(null);
}

storage.watch((key, before, foreign) => {
  const [was, now] = [idsIn(before), idsIn(storage.get(key))];
  if (was.join() === now.join()) return;
  if (!foreign) for (const id of was) released.add(id);
  settleSoon();
});
channel.onmessage = () => {
  announce();
  settleSoon();
};
addEventListener("beforeunload", (event) => unsaved().length && event.preventDefault());

for (const [id, text] of storage.recall("files") ?? []) {
  blobs.set(id, new Blob([Uint8Array.from(atob(text), (byte) => byte.charCodeAt(0))]));
}
if (blobs.size) warned.add(null); // so that what was spilled is written anew
queue = eraseOrphans().catch(() => {});
settleSoon();
