// From a conversation to a request, and from the events that come back to an answer.

import { streamChat } from "./api.js";

export const titleOf = (chat) => chat.turns[0]?.user.trim().replace(/\s+/g, " ").slice(0, 80) ?? "";

function messagesOf(system, turns) {
  const said = turns.flatMap(({ user, answer: { content, reasoning } }) => {
    const reply = { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) };
    return [{ role: "user", content: user }, ...(content ? [reply] : [])];
  });
  return system.trim() ? [{ role: "system", content: system }, ...said] : said;
}

/** The form that `forerun chat` saves and loads. */
export const exported = (chat) => JSON.stringify(messagesOf(chat.system, chat.turns), null, 2);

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

/** Fills the last turn's empty answer, calling `progress` as it grows. A failure goes in it too. */
export async function answerLastTurn(chat, signal, progress) {
  const last = chat.turns.length - 1;
  const { answer } = chat.turns[last];
  for (let dropped = chat.dropped; ; dropped += Math.ceil((last - dropped) / 2)) {
    // Many chat templates refuse two questions in a row, so one that got no answer is left out.
    const earlier = chat.turns.slice(dropped, last).filter((turn) => turn.answer.content);
    const messages = messagesOf(chat.system, [...earlier, chat.turns[last]]);
    try {
      for await (const event of streamChat({ ...chat.settings, messages }, signal)) {
        chat.dropped = dropped;
        take(answer, event);
        progress();
      }
    } catch (error) {
      if (error.code === "context_length_exceeded" && dropped < last) continue;
      if (!signal.aborted) answer.error = error.message;
    }
    return;
  }
}
