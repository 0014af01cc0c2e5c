// The form in which a message or an answer is edited. It is open while its draft exists.

import { filesKey } from "./attachments.js";
import { modelOf } from "./choice.js";
import { element } from "./dom.js";
import { draft, draftFiles, dropDraft, keepDraft } from "./drafts.js";
import { fitHeight, submitOnEnter } from "./input.js";
import { hindrance } from "./limits.js";
import { notify, withdraw } from "./notice.js";
import { Tray } from "./tray.js";

export class Editor {
  #area = element("textarea", { rows: 1, dir: "auto" });
  #target = null; // { chat, slot, text, files }, where the last two are what is being edited
  #tray = null;
  #redraw;
  opener = element("button", { onclick: () => this.#open() }, ["Edit"]);
  node = element("form", { className: "editor" });

  /**
   * `ways` maps a button's label to what it does with the text and the attachments; the last is also Enter's.
   * `redraw` shows the page anew, at once.
   */
  constructor(noun, ways, redraw, { takesFiles = false } = {}) {
    this.#redraw = redraw;
    if (takesFiles) this.#tray = new Tray(this.node, redraw, { isEdit: true });
    this.opener.ariaLabel = `Edit ${noun}`;
    this.#area.ariaLabel = `Edited ${noun}`;
    const cancel = element("button", { type: "button", onclick: () => this.#cancel() }, ["Cancel"]);
    const buttons = Object.keys(ways).map((label, index, { length }) =>
      element("button", { value: label, className: index < length - 1 ? "outlined" : "primary" }, [label]),
    );
    const row = element("div", { className: "buttons" }, [this.#tray?.button, cancel, ...buttons]);
    this.node.append(...[this.#tray?.node, this.#area, row].filter(Boolean));
    this.node.noValidate = true; // what was wrong may have been mended without typing

    submitOnEnter(this.#area);
    this.#area.oninput = () => {
      this.#area.setCustomValidity("");
      keepDraft(this.#target.chat, this.#target.slot, this.#area.value);
      fitHeight(this.#area);
    };
    this.node.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation(); // it would stop the answer too
      this.#cancel();
    };
    this.node.onsubmit = async (event) => {
      event.preventDefault();
      const { chat, slot } = this.#target;
      if (this.#tray?.reading && !(await this.#tray.reading)) return;
      if (!this.node.isConnected || this.#target.slot !== slot) return;
      const [text, files] = [this.#area.value.trim() && this.#area.value, draftFiles(chat, slot)];
      const empty = `The ${noun} is empty. Write one, or cancel.`;
      this.#area.setCustomValidity(text || files.length ? hindrance(modelOf(chat), files) : empty);
      if (!this.node.reportValidity()) return;
      ways[(event.submitter ?? buttons.at(-1)).value](text, files);
      dropDraft(chat, slot);
      this.#close();
    };
  }

  /** Returns whether the form is open. */
  update(target) {
    this.#target = target;
    const text = draft(target.chat, target.slot);
    if (text === undefined) return false;
    const changed = this.#area.value !== text;
    if (changed) this.#area.value = text;
    this.#tray?.update(target);
    if (changed || !this.node.isConnected) queueMicrotask(() => fitHeight(this.#area));
    return true;
  }

  #open() {
    withdraw("edit"); // its Undo would replace what is typed now
    keepDraft(this.#target.chat, this.#target.slot, this.#target.text, this.#target.files);
    this.#area.setCustomValidity("");
    this.#redraw();
    fitHeight(this.#area);
    this.#area.focus();
    this.node.scrollIntoView({ block: "nearest" });
  }

  #close() {
    const hadFocus = this.node.contains(document.activeElement);
    if (this.#tray) withdraw("attach");
    this.#redraw();
    if (hadFocus) this.opener.focus();
  }

  #cancel() {
    const [{ chat, slot, text, files }, typed] = [this.#target, this.#area.value];
    const attached = draftFiles(chat, slot);
    dropDraft(chat, slot);
    this.#close();
    if ((typed === text || !typed.trim()) && filesKey(attached) === filesKey(files)) return;
    notify("edit", "The edit is discarded.", "Undo", () => keepDraft(chat, slot, typed, attached));
  }
}
