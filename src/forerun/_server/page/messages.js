// From turns to the messages of a request or of an export.

import { dataUrlOf, framed, isPicture, textOf } from "./attachments.js";
import { contentOf } from "./contents.js";

export const filesOf = (turns) => turns.flatMap(({ files = [] }) => files);

/** Resolves to the attachments of these turns whose bytes the browser no longer has. */
export async function lostFiles(turns) {
  const files = filesOf(turns);
  const blobs = await Promise.all(files.map(contentOf));
  return files.filter((_, index) => !blobs[index]);
}

async function partOf(file) {
  const blob = await contentOf(file);
  if (isPicture(file)) return { type: "image_url", image_url: { url: await dataUrlOf(blob) } };
  return framed(file.name, await textOf(blob));
}

/** As the command line joins them: pictures, text files, and then what was typed. */
async function contentOfMessage({ user, files = [] }) {
  const parts = await Promise.all(files.map(partOf));
  const pictures = parts.filter((part) => part.type);
  const text = [...parts.filter((part) => !part.type), user].filter(Boolean).join("\n\n");
  return pictures.length ? [...pictures, ...(text ? [{ type: "text", text }] : [])] : text;
}

/** The server's errors know a request's pictures only by their numbers. */
export function withNames(error, pictures) {
  const nameOf = (all, number) => pictures[number - 1]?.name ?? all;
  error.message = error.message.replace(/picture (\d+) \(in message \d+\)/g, nameOf);
  return error;
}

/** These turns, but for the attachments `omitted`. */
export function without(turns, omitted) {
  return turns.map((turn) => ({ ...turn, files: turn.files?.filter((file) => !omitted.includes(file)) }));
}

/** No attachment of these turns may be lost. */
export async function messagesOf(system, turns) {
  const contents = await Promise.all(turns.map(contentOfMessage));
  const said = turns.flatMap(({ answer: { content, reasoning } }, index) => {
    const reply = { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) };
    return [{ role: "user", content: contents[index] }, ...(content ? [reply] : [])];
  });
  return system?.trim() ? [{ role: "system", content: system }, ...said] : said;
}

/** Resolves to the form that `forerun chat` saves and loads, and the attachments that it lacks. */
export async function exported(system, turns) {
  const lost = await lostFiles(turns);
  return [JSON.stringify(await messagesOf(system, without(turns, lost)), null, 2), lost];
}
