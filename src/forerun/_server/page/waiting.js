// What an answer waits for before its first token: the server, its model, pictures or a long prompt.

import { element, setChildren, setText } from "./dom.js";
import { say } from "./notice.js";
import { listed, nameOf, server, stateOf } from "./server.js";

const PATIENCE_MS = 400; // a shorter wait would only flicker
const LONG_PROMPT = 256; // tokens to read: the server reports a shorter prompt in a single step

const waits = new Map(); // from the id of a turn in this tab to { stage, due, timer }

/**
 * Notes what a turn waits for, and calls `redraw` when that is worth showing. `stage` has the id of
 * the `model`; then how many `pictures` the prompt has, of which `fresh` are in its last message;
 * and then the server's latest `prompt_progress` as `reading`.
 */
export function noteWait(turn, stage, redraw) {
  const before = waits.get(turn.id)?.stage;
  if (!before || !before.reading !== !stage.reading || before.pictures !== stage.pictures) {
    const wait = { due: isShown(waits.get(turn.id)) }; // what is on the page changes without a gap
    endWait(turn);
    wait.timer = setTimeout(() => {
      wait.due = true;
      if (isShown(wait)) say(textOf(wait.stage));
      redraw();
    }, PATIENCE_MS);
    waits.set(turn.id, wait);
  }
  waits.get(turn.id).stage = stage;
}

export function endWait(turn) {
  clearTimeout(waits.get(turn.id)?.timer);
  waits.delete(turn.id);
}

const isShown = (wait) => Boolean(wait?.due && textOf(wait.stage));

function timeLeft({ total, cache, processed, time_ms }) {
  if (processed <= cache) return "";
  const seconds = Math.round(((total - processed) * time_ms) / (processed - cache) / 1000);
  if (seconds < 2) return "";
  return ` · about ${seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`} left`;
}

function textOf({ model, pictures, fresh, reading }) {
  if (reading) {
    if (reading.total - reading.cache <= LONG_PROMPT && !fresh) return "";
    const [done, total] = [reading.processed, reading.total].map((n) => n.toLocaleString("en"));
    return `Reading the prompt: ${done} of ${total} tokens${timeLeft(reading)}`;
  }
  const state = listed(model) && stateOf(listed(model));
  if (server.starting) return "Waiting for the server to start…";
  if (state === "waiting") return `Waiting to load ${nameOf(model)} until another model is done…`;
  if (state === "loading") return `Loading ${nameOf(model)}…`;
  if (fresh) return fresh > 1 ? `Looking at ${fresh} pictures…` : "Looking at the picture…";
  return pictures ? `Looking at the earlier ${pictures > 1 ? "pictures" : "picture"}…` : "";
}

export class WaitView {
  #text = element("span");
  #bar = element("progress", { ariaLabel: "Reading the prompt" });
  #node = element("div", { className: "wait" });

  /** Returns the node, or null if there is nothing to show. */
  update(turn) {
    const wait = waits.get(turn.id);
    if (!isShown(wait)) return null;
    const { reading } = wait.stage;
    setText(this.#text, textOf(wait.stage));
    if (reading) Object.assign(this.#bar, { max: reading.total, value: reading.processed });
    setChildren(this.#node, [this.#text, reading && this.#bar]);
    return this.#node;
  }
}
