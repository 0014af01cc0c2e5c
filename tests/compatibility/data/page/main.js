// Ties the page's controls to its conversations.

import { modelName } from "./api.js";
import { answerLastTurn, exported, titleOf } from "./conversation.js";
import { byId, element, notify } from "./dom.js";
import { editSettings } from "./settings.js";
import * as store from "./store.js";
import { follow, showThread } from "./thread.js";

const chats = store.loadChats();
const running = new Map(); // from a chat's id to the AbortController of its answer
const drafts = new Map(); // from a chat's id to what was typed there and not sent
const message = byId("message");
const touch = matchMedia("(pointer: coarse)");
const newestFirst = () => [...chats.values()].sort((a, b) => b.updated - a.updated);
let current = chats.get(location.hash.slice(1)) ?? store.newChat(newestFirst()[0]);

function show() {
  const busy = running.has(current.id);
  const hadFocus = document.activeElement;
  showThread(current, busy, retry);
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  byId("export").hidden = !current.turns.length;
  const changed = current.system !== "" || Object.keys(current.settings).length > 0;
  byId("open-settings").classList.toggle("changed", changed);
  if (hadFocus?.hidden || !hadFocus?.isConnected) focusMessage();
}

let frame = 0;
function showSoon() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    show();
  });
}

function showList() {
  const items = newestFirst().map((chat) => {
    const title = titleOf(chat);
    const opener = { className: "open", title, dir: "auto", ariaCurrent: chat === current };
    const remover = { className: "delete", title: "Delete", ariaLabel: `Delete ${title}` };
    return element("li", {}, [
      element("button", { ...opener, onclick: () => open(chat) }, [title]),
      element("button", { ...remover, onclick: () => remove(chat) }, ["×"]),
    ]);
  });
  byId("chats").replaceChildren(...items);
  const kept = chats.has(current.id);
  document.title = kept ? `${titleOf(current)} · Forerun` : "Forerun";
  const hash = kept ? `#${current.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", hash || location.pathname);
}

function focusMessage() {
  if (!touch.matches) message.focus(); // on a phone it would raise the keyboard
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function open(chat) {
  // Text typed in a chat that has not begun has no other home, so it stays in the box.
  const homeless = chats.has(current.id) ? "" : message.value;
  drafts.set(current.id, message.value);
  message.value = drafts.get(chat.id) || homeless;
  current = chat;
  if (byId("sidebar").matches(":popover-open")) byId("sidebar").hidePopover();
  showList();
  show();
  fitMessage();
  follow();
  focusMessage();
}

function keep(chat) {
  chats.set(chat.id, chat);
  store.saveChat(chat);
}

function remove(chat) {
  running.get(chat.id)?.abort();
  chats.delete(chat.id);
  store.deleteChat(chat);
  open(chat === current ? store.newChat(chat) : current);
  notify("The conversation is deleted.", "Undo", () => {
    keep(chat);
    open(chat);
  });
}

/** `previous` is the answer being replaced. It comes back if nothing comes in its place. */
async function answer(chat, previous = null) {
  const [turn, controller] = [chat.turns.at(-1), new AbortController()];
  running.set(chat.id, controller);
  chat.updated = Date.now();
  if (!previous) keep(chat);
  byId("status").textContent = "";
  showList();
  show();
  follow();

  await answerLastTurn(chat, controller.signal, showSoon);
  const { content, error, timings } = turn.answer;
  if (previous?.content && !content && !timings) {
    turn.answer = previous;
    if (error) notify(error);
  }
  running.delete(chat.id);
  if (chats.has(chat.id)) keep(chat);
  if (chat === current) byId("status").textContent = error ?? content;
  show();
  if (timings && !byId("model").textContent) showModel();
}

function send() {
  if (running.has(current.id) || !message.value.trim()) return;
  current.turns.push({ user: message.value, answer: store.newAnswer() });
  message.value = "";
  fitMessage();
  answer(current);
}

function retry() {
  const turn = current.turns.at(-1);
  const previous = turn.answer;
  turn.answer = store.newAnswer();
  answer(current, previous);
}

const stop = () => running.get(current.id)?.abort();

function exportChat() {
  const href = URL.createObjectURL(new Blob([exported(current)], { type: "application/json" }));
  element("a", { href, download: `chat-${current.id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function showModel() {
  try {
    const name = await modelName();
    Object.assign(byId("model"), { textContent: name.split("/").pop(), title: name });
  } catch (error) {
    notify(error.message, "Try again", showModel);
  }
}

function applyPreferences() {
  document.documentElement.dataset.theme = byId("theme").value;
  document.body.classList.toggle("tinted", byId("tint").checked);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
message.oninput = fitMessage;
message.onkeydown = (event) => {
  // Safari ends a composition before it reports the Enter that ended it, with code 229.
  const composing = event.isComposing || event.keyCode === 229;
  const meansSend = event.ctrlKey || event.metaKey || !(event.shiftKey || touch.matches);
  if (event.key !== "Enter" || composing || !meansSend) return;
  event.preventDefault();
  send();
};
byId("stop").onclick = (event) => event.detail > 1 || stop(); // not by a double click on Send
byId("export").onclick = exportChat;
byId("new-chat").onclick = () => open(store.newChat(current));
byId("open-settings").onclick = () =>
  editSettings(current, (changes) => {
    Object.assign(current, changes);
    if (chats.has(current.id)) keep(current);
    show();
  });
byId("theme").onchange = byId("tint").onchange = () => {
  applyPreferences();
  store.savePreferences({ theme: byId("theme").value, tint: byId("tint").checked });
};

addEventListener("keydown", (event) => {
  const covered = event.isComposing || document.querySelector("dialog[open], :popover-open");
  if (event.key === "Escape" && !covered) stop();
});
addEventListener("hashchange", () => open(chats.get(location.hash.slice(1)) ?? current));
addEventListener("pagehide", () => {
  for (const chat of chats.values()) {
    if (running.has(chat.id) && chat.turns.at(-1).answer.content) store.saveChat(chat);
  }
});
store.watchChats((id, chat) => {
  if (running.has(id)) return;
  chat ? chats.set(id, chat) : chats.delete(id);
  if (id === current.id) current = chat ?? store.newChat(current);
  showList();
  show();
});

const preferences = store.loadPreferences();
byId("theme").value = preferences.theme;
byId("tint").checked = preferences.tint;
applyPreferences();
open(current);
showModel();
