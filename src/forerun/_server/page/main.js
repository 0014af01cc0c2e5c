// Ties the page's controls to its conversations.

import { answerTurn, isAnswering, stopAnswering } from "./answering.js";
import * as chats from "./chats.js";
import { NEW, chatOf } from "./chats.js";
import { carryDraft, focusMessage, showComposer, startComposer } from "./composer.js";
import { exported } from "./conversation.js";
import { byId, element } from "./dom.js";
import { takeUpDrafts } from "./drafts.js";
import { ignoreDoubleClicks } from "./input.js";
import { isNotified, notify, say, withdraw } from "./notice.js";
import { startPreferences } from "./preferences.js";
import { followServer, watchModel } from "./server.js";
import { editSettings, showSettings } from "./settings.js";
import { closeDrawer, showList } from "./sidebar.js";
import { recall, remember, sync } from "./storage.js";
import * as store from "./store.js";
import { follow, showThread } from "./thread.js";

let current = NEW; // the id of the conversation on the page
let through = null; // the id of a turn on the page. It fixes the versions, whatever other tabs add
const seen = new Set(); // the ids of the turns that have ended the page, the most recent last
let settings = {}; // those last shown, which outlast their conversation's deletion
let deleted = []; // the ids that Undo can bring back, oldest first

const shownTurns = () => chatOf(current)?.tree.path(through) ?? [];
const linked = () => (chatOf(location.hash.slice(1)) ? location.hash.slice(1) : null);

function show() {
  const [chat, turns, hadFocus] = [chatOf(current), shownTurns(), document.activeElement];
  if (current !== NEW && !chat) return; // it is about to be left
  [through, settings] = [turns.at(-1)?.id, chats.settingsOf(current)];
  remember("shown", { current, through });
  seen.delete(through);
  if (through) seen.add(through);
  showThread(chat, turns, { ask, rewrite, choose, redraw: show });
  showList(chats.newestFirst(), current, { open, remove });
  showComposer(current, isAnswering(current));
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

function enter(id, turn) {
  [current, through] = [id, turn];
  const hash = id === NEW ? "" : `#${id}`;
  if (location.hash !== hash) history.replaceState(null, "", hash || location.pathname);
}

function open(id, turn = id === current ? through : chats.chosenTurn(id)) {
  enter(id, turn);
  takeUpDrafts(id);
  closeDrawer();
  show();
  follow();
  focusMessage();
}

function openNew() {
  chats.inherit(settings);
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
  if (leaves) enter(NEW, null);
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
  const id = current;
  withdraw("attempt");
  say("");
  const ended = answerTurn(id, turn, () => id === current && showSoon());
  through = turn.id;
  show();
  follow();
  await ended;
  const { content, error } = turn.answer;
  // An attempt that gave nothing is not shown if there is an earlier answer.
  const isShown = chatOf(id)?.tree.path(turn.id).some((other) => other.id === turn.id);
  if (error && !isShown) notify("attempt", error);
  else if (id === current) say(error ?? content);
  show();
}

/** Asks this after the turn `parent`. Beside a turn that is there already, it is another version. */
const ask = (parent, text) => answer(chats.newTurn(parent, text));

function send(text) {
  if (isAnswering(current)) return false;
  const id = current;
  sync();
  leaveIfGone();
  if (current !== id) return false;
  if (current === NEW) enter(chats.begin(), null);
  ask(shownTurns().at(-1)?.id ?? null, text);
  return true;
}

/** Puts the user's text beside an answer, as another version, for the model to go on with or not. */
function rewrite({ parent, user, answer: old }, content, continues) {
  const same = content === old.content;
  const { reasoning, model, limit, dropped } = old;
  const guessed = structuredClone({ ...old.guessed, ...(!same && { content: [] }) });
  const turn = chats.newTurn(parent, user, { content, reasoning, guessed, model, limit, dropped });
  if (continues) return answer(turn);
  if (same) return;
  turn.answer.finish = "edited";
  chats.addTurn(current, turn);
  through = turn.id;
}

/** Shows one of these turns: the one last seen, with what followed it then, or else the newest. */
function choose(turns) {
  through = chatOf(current).tree.resume(turns, [...seen]);
  chats.chooseTurn(current, through);
  show();
}

function exportChat() {
  const text = exported(settings.system, shownTurns());
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `chat-${current}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

byId("stop").onclick = () => stopAnswering(current);
byId("export").onclick = exportChat;
byId("new-chat").onclick = openNew;
byId("open-settings").onclick = () => editSettings(current);
addEventListener("keydown", (event) => {
  const covered = event.isComposing || document.querySelector("dialog[open], :popover-open");
  if (event.key === "Escape" && !covered) stopAnswering(current);
});
addEventListener("hashchange", () => open(linked() ?? current));

watchModel(showSoon);
chats.watchChats((id) => {
  showSoon();
  if (store.isDeleted(id)) stopAnswering(id);
  // Without a mark of deletion, the other tab may only be moving it to the new format.
  if (id === current) setTimeout(leaveIfGone, store.isDeleted(id) ? 0 : 500);
});

if (store.hasUnreadable()) {
  notify("unreadable", "Some conversations are damaged or from a newer Forerun. They are kept, but not shown.");
}
const [first, before] = [linked() ?? NEW, recall("shown")];
ignoreDoubleClicks();
startPreferences();
startComposer(first, send, show);
open(first, before?.current === first ? before.through : chats.chosenTurn(first));
followServer();
