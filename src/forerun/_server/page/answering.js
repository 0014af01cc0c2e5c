// The answers that this tab is writing. Each is stored as it grows, for other tabs and for a crash.

import { BEAT_MS, addTurn, chatOf, ownTurns, saveTurn, settingsOf } from "./chats.js";
import { wantedBy } from "./choice.js";
import { answerLastTurn } from "./conversation.js";

const SAVE_MS = 250;

const running = new Map(); // from a chat's id to { turn, controller }
let leftAt = -Infinity;

export const isAnswering = (chat) => running.has(chat);
export const stopAnswering = (chat) => running.get(chat)?.controller.abort();

/** Adds a turn, answers it, and resolves when the answer has ended. A chat gets one at a time. */
export async function answerTurn(chat, turn, progress) {
  const { answer } = turn;
  const job = { turn, controller: new AbortController() };
  stopAnswering(chat);
  running.set(chat, job);
  ownTurns.add(turn.id);
  answer.running = Date.now();
  addTurn(chat, turn);

  let [saved, due, timer] = [0, Infinity, 0];
  const save = () => {
    [saved, due] = [performance.now(), Infinity];
    answer.running = Date.now();
    saveTurn(chat, turn);
    saveWithin(BEAT_MS);
  };
  const saveWithin = (delay) => {
    if (saved + delay >= due) return;
    due = saved + delay;
    clearTimeout(timer);
    timer = setTimeout(save, due - performance.now());
  };
  saveWithin(BEAT_MS);

  const path = chatOf(chat)?.tree.path(turn.id) ?? [];
  const turns = [...path.slice(0, path.findIndex(({ id }) => id === turn.id)), turn];
  const [model, settings] = [wantedBy(chat), settingsOf(chat)];
  const failure = await answerLastTurn(model, settings, turns, job.controller.signal, () => {
    // A hidden tab's timers are slowed, but its stream is not.
    if (performance.now() >= due) save();
    else saveWithin(SAVE_MS);
    progress();
  });

  clearTimeout(timer);
  // Firefox ends a page's requests as it leaves, which is no fault of the server's.
  if (performance.now() - leftAt > 1000) Object.assign(answer, failure);
  delete answer.running;
  ownTurns.delete(turn.id);
  if (running.get(chat) === job) running.delete(chat);
  saveTurn(chat, turn);
}

addEventListener("beforeunload", () => (leftAt = performance.now()));
addEventListener("pagehide", () => {
  for (const [chat, { turn, controller }] of running) {
    controller.abort();
    delete turn.answer.running;
    saveTurn(chat, turn);
  }
});
