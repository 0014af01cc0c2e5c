// A message's attachments in a row: a thumbnail for a picture, and a name for any other.

import { isPicture } from "./attachments.js";
import { contentOf, watchContents } from "./contents.js";
import { element, setChildren, setText } from "./dom.js";
import { canvasFor, drawn, paint } from "./drawing.js";
import { shownBytes } from "./limits.js";
import { view } from "./viewer.js";

const THUMBNAIL = 512; // pixels on the longer side

const thumbnails = new Map(); // from a picture's id to the promise of its canvas
const missing = new Set(); // functions that look again for bytes that were not found
watchContents(() => [...missing].forEach((fill) => missing.delete(fill) && fill()));

function chip(file, remove) {
  const detail = element("small", {}, [shownBytes(file.size)]);
  const label = [element("span", { dir: "auto" }, [file.name]), detail];
  const opener = element("button", { type: "button", className: "chip", title: file.name }, label);
  opener.ariaLabel = `Open ${file.name}`;
  opener.onclick = () => view(file);
  const thumbnail = isPicture(file) && file.width && canvasFor(file, THUMBNAIL);
  if (thumbnail) setChildren(opener, [thumbnail]); // at once, so that nothing moves when it is drawn

  const fill = async () => {
    const blob = await contentOf(file);
    if (!blob) missing.add(fill);
    opener.ariaLabel = `Open ${file.name}${blob ? "" : ", which is no longer stored"}`;
    detail.className = blob ? "" : "error";
    setText(detail, blob ? shownBytes(file.size) : "No longer stored");
    setChildren(opener, blob && thumbnail ? [thumbnail] : label);
    if (!blob || !thumbnail) return;
    if (!thumbnails.has(file.id)) thumbnails.set(file.id, drawn(blob, THUMBNAIL));
    const source = await thumbnails.get(file.id);
    if (source) paint(thumbnail, source);
    else setChildren(opener, label);
  };
  fill();

  const closer = remove && element("button", { type: "button", className: "remove", title: "Remove" }, ["×"]);
  if (closer) Object.assign(closer, { ariaLabel: `Remove ${file.name}`, onclick: () => remove(file) });
  return element("li", {}, [opener, closer]);
}

function comingChip(name) {
  return element("li", { className: "chip" }, [element("span", {}, [name]), element("small", {}, ["Reading…"])]);
}

export class Chips {
  #items = new Map(); // they outlast a redraw, and so keep the focus and a click
  #remove;
  node = element("ul", { className: "chips", ariaLabel: "Attachments", hidden: true });

  /** With `remove(attachment)`, each has a button for that. */
  constructor(remove = null) {
    this.#remove = remove;
  }

  /** `coming` are the names of files that are still being read. */
  update(files, coming = []) {
    const itemOf = (file) => {
      const key = `${file.id} ${file.name}`;
      return [key, this.#items.get(key) ?? chip(file, this.#remove)];
    };
    this.#items = new Map(files.map(itemOf));
    setChildren(this.node, [...this.#items.values(), ...coming.map(comingChip)]);
    this.node.hidden = !this.node.children.length;
  }
}
