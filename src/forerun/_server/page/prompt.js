// From a conversation's turns to a prompt that fits its model.

import { isTooLong, tokenize } from "./api.js";
import { isPicture } from "./attachments.js";
import { digest } from "./ids.js";
import { excessOfRequest, hindrance } from "./limits.js";
import { filesOf, lostFiles, messagesOf, withNames, without } from "./messages.js";
import { promptLimit, turnsToDrop } from "./room.js";
import { can, roomOf } from "./server.js";

/** The ids of the turns before the last whose messages were refused or did not fit. */
export function leftOut(turns) {
  const refused = turns.slice(0, -1).filter(({ answer }) => answer.error && !answer.outage && !answer.content);
  return new Set([...refused.map(({ id }) => id), ...turns.flatMap(({ answer }) => answer.without ?? [])]);
}

/** The latest of these turns' answers that records how many turns were dropped for it. */
export const lastFitted = (turns) => turns.findLast(({ answer }) => answer.dropped >= 0)?.answer;

/** The fields of an answer that tell which model it is from, and what that model saw. */
export function fitOf({ model, system, limit, dropped, oversized, without, unseen }) {
  return { model, system, limit, dropped, oversized, without, unseen };
}

/** For telling which of some messages is the longest. A picture outweighs any words. */
export const weightOf = ({ user, files = [] }) => files.reduce((sum, { size }) => sum + size, user.length);

/** The attachments that the model cannot get. One of the last message's is a failure. */
async function unseenBy(model, turns) {
  const [lost, own] = [await lostFiles(turns), filesOf(turns.slice(-1))];
  const gone = own.find((file) => lost.includes(file));
  if (gone) throw new Error(`This browser no longer has ${gone.name}. Attach it again, or edit it away.`);
  const problem = hindrance(model, own);
  if (problem) throw new Error(problem);
  return filesOf(turns).filter((file) => lost.includes(file) || (isPicture(file) && !can(model, "vision")));
}

/** Resolves to the prompt's fields of a request, the `fitOf` its answer, and its pictures. */
export async function fitted(model, system, wanted, turns, signal) {
  const [earlier, skipped, unseen] = [turns.slice(0, -1), leftOut(turns), await unseenBy(model, turns)];
  const shape = turns.at(-1).answer.content ? { continue_final_message: true } : {};
  const kept = (dropped) => turns.slice(dropped).filter(({ id }) => !skipped.has(id));
  const sent = (dropped) => without(kept(dropped), unseen);
  const prompt = async (dropped) => ({ model: model.id, ...shape, messages: await messagesOf(system, sent(dropped)) });
  const pictures = (dropped) => filesOf(sent(dropped)).filter(isPicture);
  const isOversized = (dropped) => Boolean(excessOfRequest(model, filesOf(sent(dropped))));
  const count = async (dropped) =>
    isOversized(dropped)
      ? Infinity
      : tokenize(await prompt(dropped), signal).then(
          ({ count }) => count,
          (error) => (isTooLong(error) ? Infinity : Promise.reject(withNames(error, pictures(dropped)))),
        );

  // Messages that have had no answer go with the last one. If they cannot, the longest stay behind.
  const most = earlier.findLastIndex(({ answer }) => answer.content) + 1;
  const waiting = earlier.slice(most).filter(({ id }) => !skipped.has(id));
  for (const { id } of waiting.sort((a, b) => weightOf(b) - weightOf(a))) {
    if ((await count(most)) < roomOf(model)) break;
    skipped.add(id);
  }
  const behind = earlier.slice(most).map(({ id }) => id).filter((id) => skipped.has(id));

  // Dropped turns stay dropped while the reason holds. With more room, they may fit again.
  const fit = { model: model.id, system: digest(system ?? ""), limit: promptLimit(roomOf(model), wanted) };
  const before = lastFitted(earlier);
  const holds = before?.model === fit.model && before.system === fit.system && before.limit >= fit.limit;
  fit.dropped = await turnsToDrop(count, fit.limit, holds ? Math.min(before.dropped, most) : 0, most);

  const missed = filesOf(kept(fit.dropped)).filter((file) => unseen.includes(file));
  if (missed.length) fit.unseen = missed.map(({ name }) => name);
  if (behind.length) fit.without = behind;
  if (fit.dropped && isOversized(fit.dropped - 1)) fit.oversized = true;
  return [await prompt(fit.dropped), fitOf(fit), pictures(fit.dropped)];
}
