// From a conversation to a request, and from the events that come back to an answer.

import { countTokens, isTooLong, streamChat } from "./api.js";
import { promptLimit, turnsToDrop } from "./room.js";
import { canGuess, refreshModel, roomOf } from "./server.js";

/** A message that the server refused would be refused again, so later requests go without it. */
export const isLeftOut = ({ answer }) => Boolean(answer.error) && !answer.outage && !answer.content;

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

async function ask(model, { system, speculate, ...settings }, turns, signal, progress) {
  const [earlier, last] = [turns.slice(0, -1), turns.at(-1)];
  const { answer } = last;
  const prompt = (dropped) =>
    messagesOf(system, [...earlier.slice(dropped).filter((turn) => !isLeftOut(turn)), last]);
  const shape = answer.content ? { continue_final_message: true } : {};
  const count = (dropped) =>
    countTokens({ ...shape, messages: prompt(dropped) }, signal).catch((error) => {
      if (isTooLong(error)) return Infinity;
      throw error;
    });

  const wanted = settings.max_tokens ?? model.default_max_tokens;
  const limit = promptLimit(roomOf(model), wanted);
  // Dropped turns stay dropped while the reason holds. With more room, they may fit again.
  const before = lastFitted(earlier);
  const holds = before?.model === model.id && before.limit >= limit;
  const least = holds ? Math.min(before.dropped, earlier.length) : 0;
  const dropped = await turnsToDrop(count, limit, least, earlier.length);

  // Guessing never changes the text, so a way that this server lacks need not fail the request.
  if (speculate && canGuess(speculate)) settings.speculate = speculate;
  for await (const event of streamChat({ ...settings, ...shape, messages: prompt(dropped) }, signal)) {
    Object.assign(answer, { model: model.id, limit, dropped });
    take(answer, event);
    const { prompt_tokens: read, generated_tokens: written } = answer.timings ?? {};
    if (answer.finish === "length" && written !== wanted && read + written >= roomOf(model)) {
      answer.finish = "context";
    }
    progress();
  }
}

function explained(error, model) {
  if (!isTooLong(error)) return error.message;
  const flag = roomOf(model) < model.max_model_len ? "--cache-bytes" : "--context, if the model has one";
  const remedy = error.status === 413 ? "" : `, or start forerun serve with a larger ${flag}`;
  return `This message is too long. Edit it${remedy}. The server said: ${error.message}`;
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
    const refused = [400, 413].includes(error.status);
    if (!signal.aborted) return { error: explained(error, model), ...(!refused && { outage: true }) };
  }
  return null;
}
