// Asks the server for an answer, and fills it from the events that come back.

import { isTooLong, streamChat, tokenize } from "./api.js";
import { modelFor } from "./choice.js";
import { withNames } from "./messages.js";
import { fitted, weightOf } from "./prompt.js";
import { canGuess, hasSeveral, lackOfModels, loaded, nameOf, refreshServer, roomOf, server } from "./server.js";
import { endWait, noteWait } from "./waiting.js";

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

async function* events(model, body, speculate, signal) {
  // Guessing never changes the text, so a way that this model lacks need not fail the request.
  if (speculate && canGuess(model, speculate)) {
    try {
      return yield* streamChat({ ...body, speculate }, signal);
    } catch (error) {
      // A model that is unloaded as soon as it is idle never lists its ways.
      if (model.speculate || error.status !== 400) throw error;
    }
  }
  yield* streamChat(body, signal);
}

async function ask(model, { system, speculate, ...settings }, turns, signal, progress) {
  const turn = turns.at(-1);
  const { answer } = turn;
  const wanted = settings.max_tokens ?? model.default_max_tokens;
  const [prompt, fit, pictures] = await fitted(model, system, wanted, turns, signal);
  const fresh = pictures.filter((file) => turn.files?.includes(file)).length;
  const stage = { model: model.id, pictures: pictures.length, fresh };
  noteWait(turn, stage, progress);
  const body = { ...settings, ...prompt, return_progress: true };
  try {
    for await (const event of events(model, body, speculate, signal)) {
      if (event.prompt_progress) {
        noteWait(turn, { ...stage, reading: event.prompt_progress }, progress);
      } else {
        endWait(turn);
        const writer = event.model ?? model.id; // a server with one model takes any name
        if (answer.model && answer.model !== writer) answer.begun = [...(answer.begun ?? []), answer.model];
        Object.assign(answer, fit, { model: writer });
        take(answer, event);
      }
      const { prompt_tokens: read, generated_tokens: written } = answer.timings ?? {};
      if (answer.finish === "length" && written !== wanted && read + written >= roomOf(model)) {
        answer.finish = "context";
      }
      progress();
    }
  } catch (error) {
    throw withNames(error, pictures);
  }
}

/** Of a prompt that is too long, the longest part is blamed. */
function explainedLength(error, model, system, turn) {
  const parts = [
    [weightOf(turn), `This message is too long${turn.files?.length ? " with its attachments" : ""}. Edit it`],
    [turn.answer.content.length, "This answer is too long to go on with. Shorten it"],
    [system.length, "The system prompt is too long. Shorten it in Settings", { outage: true }],
  ];
  const [[, advice, rest]] = parts.sort(([a], [b]) => b - a);
  const flag = roomOf(model) < model.max_model_len ? "--cache-bytes" : "--context, if the model has one";
  const hasLarger = server.models.some((other) => roomOf(other) > roomOf(model));
  const other = hasLarger ? "choose a model with a larger context" : `start forerun serve with a larger ${flag}`;
  const remedy = error.status === 413 ? "" : `, or ${other}`;
  return { error: `${advice}${remedy}. The server said: ${error.message}`, ...rest };
}

/** A model with no chat template refuses every message, so that is no fault of this one. */
function refusesAll(model, signal) {
  const body = { model: model.id, messages: [{ role: "user", content: "Hello" }] };
  return tokenize(body, signal).then(() => false, ({ status }) => status === 400);
}

/** The fields that record a failure. */
async function explained(error, model, system, turn, signal) {
  if (isTooLong(error)) return explainedLength(error, model, system, turn);
  if (error.status !== 400 || !model) return { error: error.message, outage: true };
  if (!(await refusesAll(model, signal))) return { error: error.message };
  const remedy = hasSeveral() ? " Choose another model." : "";
  return { error: `${nameOf(model.id)} cannot chat.${remedy} The server said: ${error.message}`, outage: true };
}

/**
 * Fills the last turn's answer, or goes on from the text in it, and calls `progress` as it grows.
 * `wanted` is the id of the conversation's model, if it has one. Resolves to the fields that record
 * a failure, or to null.
 */
export async function answerLastTurn(wanted, settings, turns, signal, progress) {
  const turn = turns.at(-1);
  let model;
  try {
    await refreshServer({ signal });
    if (lackOfModels()) throw new Error(lackOfModels());
    model = modelFor(wanted);
    if (!model) throw new Error(`The server no longer has ${nameOf(wanted)}. Choose another model, and try again.`);
    noteWait(turn, { model: model.id }, progress);
    model = await loaded(model, signal);
    await ask(model, settings, turns, signal, progress);
  } catch (error) {
    if (!signal.aborted) return await explained(error, model, settings.system ?? "", turn, signal);
  } finally {
    endWait(turn);
  }
  return null;
}
