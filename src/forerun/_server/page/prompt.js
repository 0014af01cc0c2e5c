// From a conversation's turns to a prompt that fits its model.

import { isTooLong, tokenize } from "./api.js";
import { digest } from "./ids.js";
import { promptLimit, turnsToDrop } from "./room.js";
import { roomOf } from "./server.js";

/** The ids of the turns before the last whose messages were refused or did not fit. */
export function leftOut(turns) {
  const refused = turns.slice(0, -1).filter(({ answer }) => answer.error && !answer.outage && !answer.content);
  return new Set([...refused.map(({ id }) => id), ...turns.flatMap(({ answer }) => answer.without ?? [])]);
}

function messagesOf(system, turns) {
  const said = turns.flatMap(({ user, answer: { content, reasoning } }) => {
    const reply = { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) };
    return [{ role: "user", content: user }, ...(content ? [reply] : [])];
  });
  return system?.trim() ? [{ role: "system", content: system }, ...said] : said;
}

/** The form that `forerun chat` saves and loads. */
export const exported = (system, turns) => JSON.stringify(messagesOf(system, turns), null, 2);

/** The latest of these turns' answers that records how many turns were dropped for it. */
export const lastFitted = (turns) => turns.findLast(({ answer }) => answer.dropped >= 0)?.answer;

/** The fields of an answer that tell which model it is from, and what that model saw. */
export const fitOf = ({ model, system, limit, dropped, without }) => ({ model, system, limit, dropped, without });

/** Resolves to the prompt's fields of a request, and the `fitOf` its answer. */
export async function fitted(model, system, wanted, turns, signal) {
  const [earlier, skipped] = [turns.slice(0, -1), leftOut(turns)];
  const shape = turns.at(-1).answer.content ? { continue_final_message: true } : {};
  const prompt = (dropped) => ({
    model: model.id,
    ...shape,
    messages: messagesOf(system, turns.slice(dropped).filter(({ id }) => !skipped.has(id))),
  });
  const count = (dropped) =>
    tokenize(prompt(dropped), signal).then(
      ({ count }) => count,
      (error) => (isTooLong(error) ? Infinity : Promise.reject(error)),
    );

  // Messages that have had no answer go with the last one. If they cannot, the longest stay behind.
  const most = earlier.findLastIndex(({ answer }) => answer.content) + 1;
  const waiting = earlier.slice(most).filter(({ id }) => !skipped.has(id));
  for (const { id } of waiting.sort((a, b) => b.user.length - a.user.length)) {
    if ((await count(most)) < roomOf(model)) break;
    skipped.add(id);
  }
  const without = earlier.slice(most).map(({ id }) => id).filter((id) => skipped.has(id));

  // Dropped turns stay dropped while the reason holds. With more room, they may fit again.
  const fit = { model: model.id, system: digest(system ?? ""), limit: promptLimit(roomOf(model), wanted) };
  const before = lastFitted(earlier);
  const holds = before?.model === fit.model && before.system === fit.system && before.limit >= fit.limit;
  const dropped = await turnsToDrop(count, fit.limit, holds ? Math.min(before.dropped, most) : 0, most);
  return [prompt(dropped), fitOf({ ...fit, dropped, ...(without.length && { without }) })];
}
