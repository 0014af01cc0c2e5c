// The message box, which shows the draft of one conversation.

import { modelOf } from "./choice.js";
import { byId, setText } from "./dom.js";
import { addDraft, draft, draftFiles, dropDraft, keepMessage, otherDraft, switchDraft } from "./drafts.js";
import { fitHeight, submitOnEnter, touch } from "./input.js";
import { hindrance, omission } from "./limits.js";
import { filesOf } from "./messages.js";
import { say, withdraw } from "./notice.js";
import { lastFitted } from "./prompt.js";
import { Tray } from "./tray.js";

const SLOT = "message";
const [form, box, note] = [byId("composer"), byId("message"), byId("files-note")];
let chat = null;
let files = []; // those on the page, which outlast their conversation's deletion
let tray = null;

export function focusMessage() {
  if (!touch.matches) box.focus(); // on a phone it would raise the keyboard
}

function showNote(turns) {
  const model = modelOf(chat);
  const problem = hindrance(model, files);
  const text = problem || omission(model, filesOf(turns.slice(lastFitted(turns)?.dropped)));
  if (text && text !== note.textContent) say(text);
  setText(Object.assign(note, { hidden: !text, className: problem ? "error" : "" }), text);
  byId("send").ariaDisabled = problem ? true : null;
}

export function showComposer(id, turns, busy) {
  [chat, files] = [id, draftFiles(id, SLOT)];
  tray.update({ chat, slot: SLOT });
  showNote(turns);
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
  if (box.value || files.length) addDraft(id, SLOT, box.value, files);
}

/** `send({ user, files })` returns whether it took the message. */
export function startComposer(id, send, redraw) {
  chat = id;
  if (!draft(chat, SLOT) && box.value) keepMessage(chat, SLOT, box.value); // typed before the scripts had loaded
  tray = new Tray(form, redraw);
  box.before(tray.node, tray.button);
  submitOnEnter(box);
  addEventListener("resize", () => fitHeight(box)); // its lines break anew
  box.oninput = () => {
    keepMessage(chat, SLOT, box.value);
    fitHeight(box);
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const from = chat;
    if (tray.reading && !((await tray.reading) && chat === from)) return;
    const message = { user: box.value.trim() && box.value, files: draftFiles(chat, SLOT) };
    const problem = hindrance(modelOf(chat), message.files);
    if (problem) say(`Not sent. ${problem}`);
    else if ((message.user || message.files.length) && send(message)) {
      dropDraft(from, SLOT);
      withdraw("attach");
    }
    redraw();
  };
  byId("show-draft").onclick = () => {
    const name = otherDraft(chat, SLOT);
    if (name) switchDraft(chat, SLOT, name);
    redraw();
  };
}
