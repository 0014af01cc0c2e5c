// From a conversation to a request, and from the events that come back to an answer.

import { countTokens, isTooLong, streamChat } from "./api.js";
import { digest } from "./ids.js";
import { promptLimit, turnsToDrop } from "./room.js";
import { canGuess, refreshModel, roomOf } from "./server.js";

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

function take(answer, event) {
  const [choice] = event.choices;
  const guessed = event.guessed?.some(Boolean);
  const texts = { reasoning: choice?.delta.reasoning_content, content: choice?.delta.content };
  for (const [part, text] of Object.entries(texts)) {
    if (!text) continue;
    const [start, ranges] = [answer[part].length, answer.guessed[part]];
    answer[part] += text;
    if (!guessed) continue;
    if (ranges.at(-1)?.[1] === start) ranges.at(-1)[1] += text.length;
    else ranges.push([start, start + text.length]);
  }
  if (choice?.finish_reason) {
    Object.assign(answer, { finish: choice.finish_reason, timings: event.timings, seed: event.seed });
  }
}

/** Resolves to the prompt's fields of a request, and the fields that tell an answer's fit. */
async function fitted(model, system, wanted, turns, signal) {
  const [earlier, skipped] = [turns.slice(0, -1), leftOut(turns)];
  const shape = turns.at(-1).answer.content ? { continue_final_message: true } : {};
  const prompt = (dropped) => ({
    ...shape,
    messages: messagesOf(system, turns.slice(dropped).filter(({ id }) => !skipped.has(id))),
  });
  const count = (dropped) =>
    countTokens(prompt(dropped), signal).catch((error) => {
      if (isTooLong(error)) return Infinity;
      throw error;
    });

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
  return [prompt(dropped), { ...fit, dropped, ...(without.length && { without }) }];
}

async function ask(model, { system, speculate, ...settings }, turns, signal, progress) {
  const { answer } = turns.at(-1);
  const wanted = settings.max_tokens ?? model.default_max_tokens;
  const [prompt, fit] = await fitted(model, system, wanted, turns, signal);
  // Guessing never changes the text, so a way that this server lacks need not fail the request.
  if (speculate && canGuess(speculate)) settings.speculate = speculate;
  for await (const event of streamChat({ ...settings, ...prompt }, signal)) {
    Object.assign(answer, fit);
    take(answer, event);
    const { prompt_tokens: read, generated_tokens: written } = answer.timings ?? {};
    if (answer.finish === "length" && written !== wanted && read + written >= roomOf(model)) {
      answer.finish = "context";
    }
    progress();
  }
}

/** The fields that record a failure. Of a prompt that is too long, the longest part is blamed. */
function explained(error, model, system, { user, answer }) {
  if (!isTooLong(error)) return { error: error.message, ...(error.status !== 400 && { outage: true }) };
  const parts = [
    [user, "This message is too long. Edit it"],
    [answer.content, "This answer is too long to go on with. Shorten it"],
    [system, "The system prompt is too long. Shorten it in Settings", { outage: true }],
  ];
  const [[, advice, rest]] = parts.sort(([a], [b]) => b.length - a.length);
  const flag = roomOf(model) < model.max_model_len ? "--cache-bytes" : "--context, if the model has one";
  const remedy = error.status === 413 ? "" : `, or start forerun serve with a larger ${flag}`;
  return { error: `${advice}${remedy}. The server said: ${error.message}`, ...rest };
}

/**
 * Fills the last turn's answer, or goes on from the text in it, and calls `progress` as it grows.
 * Resolves to the fields that record a failure, or to null.
 */
export async function answerLastTurn(settings, turns, signal, progress) {
  let model;
  try {
    model = await refreshModel({ signal });
    await ask(model, settings, turns, signal, progress);
  } catch (error) {
    if (!signal.aborted) return explained(error, model, settings.system ?? "", turns.at(-1));
  }
  return null;
}
