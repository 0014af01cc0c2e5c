// What the page tells the reader: a line above the message box, and words for a screen reader.

import { byId } from "./dom.js";

// From a topic to { text, label, action }. The newest is shown, and the others wait behind it.
const notices = new Map();

function show() {
  const [topic, { text = "", label = "", action } = {}] = [...notices].at(-1) ?? [];
  if (byId("notice").contains(document.activeElement)) byId("message").focus();
  byId("notice").hidden = !topic;
  byId("notice-text").textContent = text;
  byId("notice-close").onclick = () => withdraw(topic);
  Object.assign(byId("notice-action"), { textContent: label, hidden: !action }).onclick = () => {
    withdraw(topic);
    action();
  };
}

/** Replaces any notice on the same topic. It may have a button. */
export function notify(topic, text, label = "", action = null) {
  notices.delete(topic);
  notices.set(topic, { text, label, action });
  show();
}

export const isNotified = (topic) => notices.has(topic);

export function withdraw(topic) {
  if (notices.delete(topic)) show();
}

export function say(text) {
  byId("status").textContent = text;
}
