// The form in which a message or an answer is edited. It is open while its draft exists.

import { element } from "./dom.js";
import { draft, dropDraft, keepDraft } from "./drafts.js";
import { fitHeight, submitOnEnter } from "./input.js";
import { notify, withdraw } from "./notice.js";

export class Editor {
  #area = element("textarea", { rows: 1, dir: "auto" });
  #target = null; // { chat, slot, text }, where `text` is what is being edited
  #redraw;
  opener = element("button", { onclick: () => this.#open() }, ["Edit"]);
  node = element("form", { className: "editor" });

  /**
   * `ways` maps a button's label to what it does with the text; the last is also Enter's.
   * `redraw` shows the page anew, at once.
   */
  constructor(noun, ways, redraw) {
    this.#redraw = redraw;
    this.opener.ariaLabel = `Edit ${noun}`;
    this.#area.ariaLabel = `Edited ${noun}`;
    const cancel = element("button", { type: "button", onclick: () => this.#cancel() }, ["Cancel"]);
    const buttons = Object.keys(ways).map((label, index, { length }) =>
      element("button", { value: label, className: index < length - 1 ? "outlined" : "primary" }, [label]),
    );
    this.node.append(this.#area, element("div", { className: "buttons" }, [cancel, ...buttons]));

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
    this.node.onsubmit = (event) => {
      event.preventDefault();
      const [{ chat, slot }, text] = [this.#target, this.#area.value];
      this.#area.setCustomValidity(text.trim() ? "" : `The ${noun} is empty. Write one, or cancel.`);
      if (!this.node.reportValidity()) return;
      ways[(event.submitter ?? buttons.at(-1)).value](text);
      dropDraft(chat, slot);
      this.#close();
    };
  }

  /** Returns whether the form is open. */
  update(target) {
    this.#target = target;
    const text = draft(target.chat, target.slot);
    if (text === undefined) return false;
    if (this.#area.value !== text) this.#area.value = text;
    if (!this.node.isConnected) queueMicrotask(() => fitHeight(this.#area));
    return true;
  }

  #open() {
    withdraw("edit"); // its Undo would replace what is typed now
    keepDraft(this.#target.chat, this.#target.slot, this.#target.text);
    this.#area.setCustomValidity("");
    this.#redraw();
    fitHeight(this.#area);
    this.#area.focus();
    this.node.scrollIntoView({ block: "nearest" });
  }

  #close() {
    const hadFocus = this.node.contains(document.activeElement);
    this.#redraw();
    if (hadFocus) this.opener.focus();
  }

  #cancel() {
    const [{ chat, slot, text }, typed] = [this.#target, this.#area.value];
    dropDraft(chat, slot);
    this.#close();
    if (typed === text || !typed.trim()) return;
    notify("edit", "The edit is discarded.", "Undo", () => keepDraft(chat, slot, typed));
  }
}
