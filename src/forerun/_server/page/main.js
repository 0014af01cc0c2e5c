// Ties the page's controls to its conversations.

import { answerTurn, isAnswering, stopAnswering } from "./answering.js";
import * as chats from "./chats.js";
import { NEW, chatOf } from "./chats.js";
import { chooseModel, settleModel, takeLastChosen } from "./choice.js";
import { carryDraft, focusMessage, showComposer, startComposer } from "./composer.js";
import { contentOf } from "./contents.js";
import { byId, element } from "./dom.js";
import { takeUpDrafts } from "./drafts.js";
import { ignoreDoubleClicks } from "./input.js";
import { exported } from "./messages.js";
import { isNotified, notify, say, withdraw } from "./notice.js";
import { showModel, startPicker } from "./picker.js";
import { startPreferences } from "./preferences.js";
import { fitOf } from "./prompt.js";
import { followServer, watchServer } from "./server.js";
import { editSettings, showSettings } from "./settings.js";
import { closeDrawer, showList } from "./sidebar.js";
import { recall, remember, sync } from "./storage.js";
import * as store from "./store.js";
import { follow, showThread } from "./thread.js";

let current = NEW; // the id of the conversation on the page
// From a chat's id to the id of a turn in it. That fixes its versions, whatever other tabs add.
const through = new Map(recall("through") ?? []);
const seen = new Set(); // the ids of the turns that have ended the page, the most recent last
let settings = {}; // those last shown, which outlast their conversation's deletion
let deleted = []; // the ids that Undo can bring back, oldest first

const shownTurns = () => chatOf(current)?.tree.path(through.get(current)) ?? [];
const linked = () => (chatOf(location.hash.slice(1)) ? location.hash.slice(1) : null);

function show() {
  const [chat, turns, hadFocus] = [chatOf(current), shownTurns(), document.activeElement];
  if (current !== NEW && !chat) return; // it is about to be left
  const end = turns.at(-1)?.id;
  settings = chats.settingsOf(current);
  remember("through", [...through.set(current, end)]);
  seen.delete(end);
  if (end) seen.add(end);
  showModel(current, turns);
  showThread(chat, turns, { ask, rewrite, choose, redraw: show });
  showList(chats.newestFirst(), current, { open, remove });
  showComposer(current, turns, isAnswering(current));
  chats.allFilesOf(current).forEach(contentOf); // Undo needs them if another tab deletes the chat
  showSettings(current);
  byId("export").hidden = !chat;
  document.title = chat ? `${chat.title} · Forerun` : "Forerun";
  if (hadFocus === document.body || !hadFocus) return;
  if (!hadFocus.checkVisibility()) focusMessage();
  else if (hadFocus !== document.activeElement) hadFocus.focus({ preventScroll: true }); // it moved
}

let frame = 0;
function showSoon() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    show();
  });
}

function enter(id) {
  if (id !== current) withdraw("attempt");
  current = id;
  if (!through.get(id)) through.set(id, chats.chosenTurn(id));
  const hash = id === NEW ? "" : `#${id}`;
  if (location.hash !== hash) history.replaceState(null, "", hash || location.pathname);
}

function open(id) {
  const moves = id !== current;
  enter(id);
  takeUpDrafts(id, (slot) => slot !== "settings");
  closeDrawer();
  show();
  if (moves) follow();
  focusMessage();
}

function openNew() {
  chats.inherit(settings);
  takeLastChosen();
  open(NEW);
}

function offerUndo(text) {
  notify("deleted", text, "Undo", () => {
    const id = deleted.pop();
    store.restoreChat(id);
    if (chatOf(id)) open(id);
    if (deleted.length) offerUndo("An earlier conversation is deleted too.");
  });
}

function noteDeleted(id, text) {
  deleted = [...(isNotified("deleted") ? deleted : []), id];
  offerUndo(text);
}

function remove(id) {
  const leaves = id === current;
  if (leaves) enter(NEW);
  store.deleteChat(id);
  if (leaves) openNew();
  else open(current);
  noteDeleted(id, "The conversation is deleted.");
}

/** Leaves a conversation that another tab has taken away. What was being typed comes along. */
function leaveIfGone() {
  const id = current;
  if (id === NEW || chatOf(id)) return;
  carryDraft(NEW);
  openNew();
  noteDeleted(id, "The conversation was deleted in another tab.");
}

async function answer(turn) {
  const [id, from] = [current, through.get(current)];
  withdraw("attempt");
  say("");
  const ended = answerTurn(id, turn, () => id === current && showSoon());
  through.set(id, turn.id);
  show();
  follow();
  await ended;
  const { content, error } = turn.answer;
  // An attempt that gave nothing is not shown if there is an earlier answer.
  const isShown = chatOf(id)?.tree.path(turn.id).some((other) => other.id === turn.id);
  if (!isShown && through.get(id) === turn.id) through.set(id, from);
  const where = id === current ? "" : `In “${chatOf(id)?.title}”: `;
  if (error && !isShown && chatOf(id)) notify("attempt", where + error);
  else if (id === current) say(error ?? content);
  show();
}

/** Asks this after the turn `parent`. Beside a turn that is there already, it is another version. */
const ask = (parent, message) => answer(chats.newTurn(parent, message));

function send(message) {
  if (isAnswering(current)) return false;
  const id = current;
  sync();
  leaveIfGone();
  if (current !== id) return false;
  if (current === NEW) {
    enter(chats.begin());
    settleModel(current);
  }
  ask(shownTurns().at(-1)?.id ?? null, message);
  return true;
}

/** Puts the user's text beside an answer, as another version, for the model to go on with or not. */
function rewrite({ parent, answer: old, ...message }, content, continues) {
  const same = content === old.content;
  const { reasoning, begun } = old;
  const guessed = structuredClone({ ...old.guessed, ...(!same && { content: [] }) });
  const turn = chats.newTurn(parent, message, { content, reasoning, guessed, begun, ...fitOf(old) });
  if (continues) return answer(turn);
  if (same) return;
  turn.answer.finish = "edited";
  chats.addTurn(current, turn);
  through.set(current, turn.id);
}

/** Shows one of these turns: the one last seen, with what followed it then, or else the newest. */
function choose(turns) {
  const turn = chatOf(current).tree.resume(turns, [...seen]);
  through.set(current, turn);
  chats.chooseTurn(current, turn);
  show();
}

function pick(model) {
  withdraw("attempt");
  chooseModel(current, model);
  show();
}

async function exportChat() {
  const id = current;
  const [text, lost] = await exported(settings.system, shownTurns());
  const names = lost.map(({ name }) => name).join(", ");
  if (names) notify("export", `The export lacks what this browser no longer has: ${names}.`);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `chat-${id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

byId("stop").onclick = () => stopAnswering(current);
byId("export").onclick = () =>
  exportChat().catch((error) => notify("export", `The chat could not be exported: ${error.message}`));
byId("new-chat").onclick = openNew;
byId("open-settings").onclick = () => editSettings(current);
addEventListener("keydown", (event) => {
  const covered = event.isComposing || document.querySelector("dialog[open], :popover-open");
  if (event.key === "Escape" && !covered) stopAnswering(current);
});
addEventListener("hashchange", () => open(linked() ?? current));

watchServer(showSoon);
chats.watchChats((id) => {
  showSoon();
  if (store.isDeleted(id)) stopAnswering(id);
  else if (deleted.includes(id) && chatOf(id)) {
    deleted = deleted.filter((other) => other !== id); // another tab's Undo
    if (!deleted.length) withdraw("deleted");
  }
  // Without a mark of deletion, the other tab may only be moving it to the new format.
  if (id === current) setTimeout(leaveIfGone, store.isDeleted(id) ? 0 : 500);
});

if (store.hasUnreadable()) {
  notify("unreadable", "Some conversations are damaged or from a newer Forerun. They are kept, but not shown.");
}
const first = linked() ?? NEW;
chats.takeUpSettings();
ignoreDoubleClicks();
startPreferences();
startPicker(pick);
startComposer(first, send, show);
open(first);
followServer();
