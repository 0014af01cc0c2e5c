// What a model can be sent, by its card. Each check gives a sentence, or "" if all is well.

import { isPicture } from "./attachments.js";
import { can, nameOf, server } from "./server.js";

const MOST_BYTES = 64 << 20; // of a file, as on the command line, while the model's limit is unknown

export function shownBytes(count) {
  if (count < 1024) return `${count} B`;
  const [size, unit] = count < 2 ** 20 ? [count / 1024, "KiB"] : [count / 2 ** 20, "MiB"];
  return `${size.toLocaleString("en", { maximumFractionDigits: size < 100 ? 1 : 0 })} ${unit}`;
}

const sizeOf = (files) => files.reduce((sum, { size }) => sum + size, 0);

function overLimit(subject, size, most) {
  if (!(size > most)) return "";
  const amount = shownBytes(size) === shownBytes(most) ? "just over" : `${shownBytes(size)}, over`;
  return `${subject} ${amount} the limit of ${shownBytes(most)}.`;
}

export function excessOfFile(model, file) {
  const { name, size, width, height } = file;
  const { bytes, pixels } = isPicture(file) ? (model?.picture_limits ?? {}) : { bytes: model?.max_body_bytes };
  const over = overLimit(`${name} has`, size, bytes ?? MOST_BYTES);
  if (over) return `${over} ${isPicture(file) ? "Scale it down, or save it as a JPEG." : "Attach a part of it."}`;
  if (!(width * height > pixels)) return "";
  return `${name} has ${width} by ${height} pixels, over the limit of ${pixels / 1e6} million. Scale it down.`;
}

/** Of all the attachments in one request. */
export function excessOfRequest(model, files) {
  const [pictures, texts] = [files.filter(isPicture), files.filter((file) => !isPicture(file))];
  const { count, total_bytes } = model?.picture_limits ?? {};
  const over =
    (pictures.length > count && `There are ${pictures.length} pictures, over the limit of ${count}.`) ||
    overLimit("The pictures have", sizeOf(pictures), total_bytes) ||
    overLimit("The text files have", sizeOf(texts), model?.max_body_bytes);
  return files.map((file) => excessOfFile(model, file)).find(Boolean) ?? (over && `${over} Remove some.`);
}

const isBlindTo = (model, files) => files.some(isPicture) && !can(model, "vision");

/** Why a message with these attachments cannot be sent. */
export function hindrance(model, files) {
  if (!isBlindTo(model, files)) return excessOfRequest(model, files);
  const other = server.models.find(({ capabilities }) => capabilities?.includes("vision"));
  const remedy = other
    ? `choose a model that can, such as ${nameOf(other.id)}`
    : "start forerun serve with a vision model";
  return `${nameOf(model.id)} cannot see pictures. Remove them, or ${remedy}.`;
}

/** What the model will not get of these attachments of earlier messages. */
export function omission(model, files) {
  return isBlindTo(model, files) ? `${nameOf(model.id)} cannot see pictures, so it gets this chat without them.` : "";
}
