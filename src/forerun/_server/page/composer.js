// The message box, which shows the draft of one conversation.

import { byId } from "./dom.js";
import { addDraft, draft, dropDraft, keepDraft, otherDraft, switchDraft } from "./drafts.js";
import { fitHeight, submitOnEnter, touch } from "./input.js";

const SLOT = "message";
const box = byId("message");
let chat = null;

export function focusMessage() {
  if (!touch.matches) box.focus(); // on a phone it would raise the keyboard
}

export function showComposer(id, busy) {
  chat = id;
  const text = draft(chat, SLOT) ?? "";
  if (box.value !== text) {
    box.value = text;
    fitHeight(box);
  }
  byId("other-draft").hidden = !otherDraft(chat, SLOT);
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
}

/** Keeps what is in the box as a draft of another conversation. */
export function carryDraft(id) {
  if (box.value) addDraft(id, SLOT, box.value);
}

/** `send(text)` returns whether it took the message. */
export function startComposer(id, send, redraw) {
  chat = id;
  if (!draft(chat, SLOT)) carryDraft(chat); // typed before the scripts had loaded
  submitOnEnter(box);
  box.oninput = () => {
    if (box.value) keepDraft(chat, SLOT, box.value);
    else dropDraft(chat, SLOT);
    fitHeight(box);
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const from = chat;
    if (box.value.trim() && send(box.value)) dropDraft(from, SLOT);
    redraw();
  };
  byId("show-draft").onclick = () => {
    const name = otherDraft(chat, SLOT);
    if (name) switchDraft(chat, SLOT, name);
    redraw();
  };
}
