// A conversation's turns, which form a tree.
//
// A turn is { id, parent, created, user, files, answer }. Turns with one parent are alternatives:
// those with the same `user` text and `files` are answers to one message, and the others are edits.

import { filesKey } from "./attachments.js";

const messageKey = ({ user, files }) => `${filesKey(files)} ${user}`;
const asksSame = (a, b) => a.user === b.user && filesKey(a.files) === filesKey(b.files);
const isBlank = ({ content, reasoning }) => !content && !reasoning;

/** Whether a turn broke off with just the text that an earlier version has. */
function repeats(turn, earlier) {
  const { content, reasoning, timings, finish } = turn.answer;
  const isSame = (other) =>
    asksSame(other, turn) && other.answer.content === content && other.answer.reasoning === reasoning;
  return !timings && finish !== "edited" && earlier.some(isSame);
}

export class Tree {
  #turns;
  #children = new Map([[null, []]]); // from an id, or null, to the turns shown after it
  #latest = new Map(); // from an id to when the newest turn at or after it was made

  /** `isRunning(turn)` tells whether some tab is still writing the answer. */
  constructor(turns, isRunning) {
    turns = turns.toSorted((a, b) => a.created - b.created || (a.id < b.id ? -1 : 1));
    this.#turns = new Map(turns.map((turn) => [turn.id, turn]));
    for (const turn of turns) this.#children.set(turn.id, []);
    for (const turn of turns) this.#children.get(this.#parentOf(turn)?.id ?? null).push(turn);

    // An attempt that gave nothing new is no version, unless it is all that its message has.
    const isVoid = (turn, index, all) =>
      (isBlank(turn.answer) || repeats(turn, all.slice(0, index))) &&
      !isRunning(turn) &&
      !this.#children.get(turn.id).length;
    const outdone = (turn, index, all) =>
      all.some((other, at) => asksSame(other, turn) && (at > index || !isVoid(other, at, all)));
    for (const [id, all] of this.#children) {
      this.#children.set(id, all.filter((...place) => !isVoid(...place) || !outdone(...place)));
    }

    const downwards = [...this.#children.get(null)];
    for (const turn of downwards) downwards.push(...this.#children.get(turn.id));
    for (const { id, created } of downwards.reverse()) {
      const later = this.#children.get(id).map((child) => this.#latest.get(child.id));
      this.#latest.set(id, Math.max(created, ...later));
    }
    this.updated = turns.at(-1)?.created ?? 0;
    this.first = this.#children.get(null).at(-1); // the newest form of the first message
  }

  /** A turn whose parent is damaged or gone starts the conversation. */
  #parentOf = (turn) => this.#turns.get(turn.parent);
  #siblings = (turn) => this.#children.get(this.#parentOf(turn)?.id ?? null);

  #newest(turns) {
    return turns.toSorted((a, b) => this.#latest.get(a.id) - this.#latest.get(b.id)).at(-1);
  }

  /** The versions of this turn's answer, oldest first. */
  answers(turn) {
    return this.#siblings(turn).filter((other) => asksSame(other, turn));
  }

  /** The versions of this turn's message, oldest first, each as the list of its answers. */
  messages(turn) {
    return [...Map.groupBy(this.#siblings(turn), messageKey).values()];
  }

  /** The last of the ids `seen` that lies at or after one of these turns, or else the newest's. */
  resume(turns, seen) {
    const passes = (id) => this.#latest.has(id) && this.path(id).some((on) => turns.includes(on));
    return seen.findLast(passes) ?? this.#newest(turns).id;
  }

  /** The turns from the start to an end: through `id`, and otherwise by the most recent way. */
  path(id) {
    let through = this.#turns.get(id);
    if (through && !this.#latest.has(id)) through = this.#newest(this.answers(through));
    const path = [];
    for (let turn = through; this.#latest.has(turn?.id); turn = this.#parentOf(turn)) path.push(turn);
    path.reverse();
    for (let next; (next = this.#newest(this.#children.get(path.at(-1)?.id ?? null))); ) {
      path.push(next);
    }
    return path;
  }
}
