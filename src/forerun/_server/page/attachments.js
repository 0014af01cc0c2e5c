// Pictures and text files that go with a message.
//
// An attachment is { id, name, type, size }, and a picture's also has `width` and `height` if the
// browser can show it. The id comes from its bytes, which contents.js keeps as they were given.

import { sidesOf } from "./drawing.js";
import { digest, digestBytes } from "./ids.js";

const TEXT = "text/plain";
const SIGNATURES = {
  "image/png": /^\x89PNG\r\n\x1a\n/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/webp": /^RIFF....WEBP/s,
  "image/gif": /^GIF8[79]a/,
  "image/bmp": /^BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0/s,
  "image/tiff": /^(II[*+]\0|MM\0[*+])/,
  "image/avif": /^\0\0..ftyp(....){0,8}avi[fs]/s,
};
const REFUSED = [
  [/^\0\0..ftyp(hei[cxms]|hev[cx]|m[is]f1)/s, "is a HEIC picture. Save it as a JPEG or PNG."],
  [/^(\xff\n|\0\0\0\x0cJXL )/, "is a JPEG XL picture. Save it as a JPEG or PNG."],
  [/^%PDF-/, "is a PDF. Attach its text, or pictures of its pages."],
];

export const isPicture = ({ type }) => type !== TEXT;

export const isAttachment = (file) =>
  typeof file?.id === "string" &&
  typeof file.name === "string" &&
  Number.isFinite(file.size) &&
  (file.type === TEXT || Object.hasOwn(SIGNATURES, file.type));

/** Equal for equal lists of attachments. */
export const filesKey = (files = []) => digest(files.map(({ id, name }) => [id, name]));

/** Tells a picture by its first bytes, whatever it is called. Anything else has to be text. */
export async function typeOf(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 64).arrayBuffer()));
  const type = Object.keys(SIGNATURES).find((type) => SIGNATURES[type].test(start));
  const refusal = !type && REFUSED.find(([signature]) => signature.test(start));
  if (refusal) throw new Error(`${file.name} ${refusal[1]}`);
  return type ?? TEXT;
}

/** As `forerun generate --file` reads it. Throws if it is neither UTF-8 nor UTF-16. */
export async function textOf(blob) {
  const bytes = new Uint8Array(await blob.arrayBuffer());
  // UTF-16 starts with its byte-order mark, or with a character of which half is zero.
  const [isBig, isLittle] = [bytes[0] === 0xfe || bytes[0] === 0, bytes[0] === 0xff || bytes[1] === 0];
  const encoding = isBig ? "utf-16be" : isLittle ? "utf-16le" : "utf-8";
  const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  return text.replace(/^\ufeff+/, "").replace(/\r\n?/g, "\n").replace(/\n$/, "");
}

/** Its name, then a Markdown code block whose fence nothing in the text can close. */
export function framed(name, text) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text}\n${fence}`;
}

export function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

async function requireText(name, blob) {
  const text = await textOf(blob).catch(() => null);
  if (text !== null && !text.includes("\0")) return;
  if (!(await blob.text()).includes("\0")) throw new Error(`${name} is not UTF-8 or UTF-16 text. Save it as UTF-8.`);
  throw new Error(`${name} is neither a picture nor text. Convert it to plain text, a JPEG or a PNG.`);
}

/** Resolves to [attachment, blob]. The blob is a copy, since the file may change on its disk. */
export async function readAttachment(file, type) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const blob = new Blob([bytes], { type });
  const attachment = { id: digestBytes(bytes), name: file.name.toWellFormed(), type, size: bytes.length };
  // The server may read a picture that the browser cannot, such as a TIFF.
  if (isPicture(attachment)) Object.assign(attachment, await sidesOf(blob));
  else await requireText(file.name, blob);
  return [attachment, blob];
}
