// Reads format 1, which release 0.1.0 wrote and a tab of that release still writes.
//
// "forerun.chat.ID" holds a whole conversation:
//   { version: 1, id, updated, system, settings, dropped, turns: [{ user, answer }] }

import { digest } from "./ids.js";

export const OLD_PREFIX = "forerun.chat.";

const allOf = (type, ...values) => values.every((value) => typeof value === type);
const isRanges = (ranges) => Array.isArray(ranges) && ranges.every(Array.isArray);

/** Whether a turn has the fields that both formats share. */
export function isTurn(turn) {
  const { content, reasoning, guessed, timings: t } = turn?.answer ?? {};
  return (
    allOf("string", turn?.user, content, reasoning) &&
    [guessed?.content, guessed?.reasoning].every(isRanges) &&
    (!t || allOf("number", t.queue_ms, t.prefill_ms, t.decode_ms, t.ttft_ms, t.decode_tps ?? 0))
  );
}

export function isOldChat(id, chat) {
  return (
    chat?.version === 1 &&
    chat.id === id &&
    Boolean(chat.settings) &&
    allOf("string", chat.system) &&
    allOf("number", chat.updated, chat.dropped) &&
    Array.isArray(chat.turns) &&
    chat.turns.every(isTurn)
  );
}

/**
 * The conversation as [kind, name, fields] of format 2. A turn's name comes from its text and its
 * parent, so every tab gives it the same one, and an answer that an old tab redoes gets a new one.
 */
export function upgraded(chat) {
  let parent = null;
  const turns = chat.turns.map(({ user, answer }, index) => {
    const after = chat.turns.length - 1 - index;
    const turn = { parent, created: chat.updated - after, user, answer: { ...answer } };
    if (!after) turn.answer.dropped = chat.dropped;
    parent = digest(parent, user, answer.content, answer.reasoning, answer.seed);
    return ["turn", parent, turn];
  });
  const settings = Object.entries({ ...chat.settings, system: chat.system });
  return [...turns, ...settings.map(([name, value]) => ["setting", name, { value }])];
}
