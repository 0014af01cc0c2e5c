// The attachments of a draft, which come by a button, a paste or a drop.

import { readAttachment, typeOf } from "./attachments.js";
import { Chips } from "./chips.js";
import { modelOf } from "./choice.js";
import { keepContent } from "./contents.js";
import { byId, element } from "./dom.js";
import { draft, draftFiles, keepDraft, keepMessage } from "./drafts.js";
import { excessOfFile } from "./limits.js";
import { notify, say, withdraw } from "./notice.js";
import { counted } from "./timeline.js";

const MOST_NAMED = 3; // of the files that are refused together

const trays = new WeakMap(); // from a form to its tray
let unread = 0; // files on their way into any tray
const isSame = (a, b) => a.id === b.id && a.name === b.name;

async function read(file, model) {
  const refuseExcess = (facts) => {
    const excess = excessOfFile(model, facts);
    if (excess) throw new Error(excess);
  };
  try {
    const type = await typeOf(file);
    refuseExcess({ name: file.name, size: file.size, type }); // before it is in memory
    const [attachment, blob] = await readAttachment(file, type);
    refuseExcess(attachment);
    await keepContent(attachment, blob);
    return attachment;
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
    throw new Error(`${file.name} could not be read. If it is a folder, attach the files in it.`);
  }
}

export class Tray {
  #chips = new Chips((file) => this.#remove(file));
  #target = null; // { chat, slot }
  #coming = []; // { chat, slot, name } for each file that is being read
  #queue = null; // files are read in the order given
  #redraw;
  #isEdit;
  node = this.#chips.node;
  button = element("button", { type: "button", className: "attach", ariaLabel: "Attach files" }, ["+"]);

  /** An edit's draft may be empty, and is never begun by its tray. */
  constructor(form, redraw, { isEdit = false } = {}) {
    [this.#redraw, this.#isEdit] = [redraw, isEdit];
    trays.set(form, this);
    const input = element("input", { type: "file", multiple: true, hidden: true });
    form.append(input);
    this.button.title = "Attach pictures or text files";
    this.button.onclick = () => input.click();
    input.onchange = () => {
      this.add([...input.files]);
      input.value = ""; // or choosing the same file again would be no change
    };
  }

  update({ chat, slot }) {
    this.#target = { chat, slot };
    const coming = this.#coming.filter((file) => file.chat === chat && file.slot === slot);
    this.#chips.update(draftFiles(chat, slot), coming.map(({ name }) => name));
  }

  /** Resolves to whether all of the files that were being read came. Null if there are none. */
  get reading() {
    return this.#coming.length ? this.#allCame() : null;
  }

  async #allCame() {
    while (this.#coming.length) await this.#queue; // more may be added meanwhile
    return this.#queue;
  }

  add(files) {
    const target = this.#target; // another conversation may be on the page by the end
    const earlier = this.#coming.length ? this.#queue : Promise.resolve(true);
    withdraw("attach");
    unread += files.length;
    this.#coming.push(...files.map(({ name }) => ({ ...target, name })));
    this.#redraw();
    this.#queue = earlier.then(async (earlierCame) => {
      const [taken, refusals] = [[], []];
      for (const file of files) {
        try {
          const attachment = await read(file, modelOf(target.chat));
          const hasIt = (others) => others.some((other) => isSame(other, attachment));
          this.#change(target, (others) => (hasIt(others) ? others : [...others, attachment]));
          taken.push(file.name);
        } catch (error) {
          refusals.push(error.message);
        }
        unread -= 1;
        this.#coming.shift();
        this.#redraw();
      }
      if (taken.length) say(`Attached ${taken.join(", ")}.`);
      const others = refusals.splice(MOST_NAMED).length;
      if (others) refusals.push(`${counted(others, "other file")} could not be attached either.`);
      if (refusals.length) notify("attach", refusals.join(" "));
      return earlierCame && !refusals.length;
    });
  }

  #change({ chat, slot }, changed) {
    const [text, files] = [draft(chat, slot), changed(draftFiles(chat, slot))];
    if (!this.#isEdit) keepMessage(chat, slot, text ?? "", files);
    else if (text !== undefined) keepDraft(chat, slot, text, files);
  }

  #remove(file) {
    const [target, without] = [this.#target, (files) => files.filter((other) => !isSame(other, file))];
    const index = draftFiles(target.chat, target.slot).findIndex((other) => isSame(other, file));
    const buttons = this.node.querySelectorAll(".remove");
    (buttons[index + 1] ?? buttons[index - 1] ?? this.button).focus();
    this.#change(target, without);
    this.#redraw();
    const undo = () => this.#change(target, (files) => without(files).toSpliced(index, 0, file));
    notify("attach", `${file.name} is removed.`, "Undo", undo);
  }
}

/** The form that gets an event's files: the edit that it is in, or else the message box's. */
function formFor({ target }) {
  if (document.querySelector("dialog[open]")) return null;
  const form = target.closest?.("form");
  return trays.has(form) ? form : byId("composer");
}

function mark(form) {
  for (const marked of document.querySelectorAll(".receiving")) marked.classList.toggle("receiving", marked === form);
  form?.classList.add("receiving");
}

addEventListener("beforeunload", (event) => unread && event.preventDefault());
addEventListener("paste", (event) => {
  const [data, form] = [event.clipboardData, formFor(event)];
  // Office programs put a picture of the text beside the text.
  const isText = data.types.includes("text/html") && data.getData("text/plain").trim();
  if (!form || !data.files.length || isText) return;
  event.preventDefault();
  trays.get(form).add([...data.files]);
});
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault(); // or the browser would leave the page for the file
  event.dataTransfer.dropEffect = formFor(event) ? "copy" : "none";
  mark(formFor(event));
});
addEventListener("dragleave", () => mark(null));
addEventListener("drop", (event) => {
  mark(null);
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  trays.get(formFor(event))?.add([...event.dataTransfer.files]);
});
