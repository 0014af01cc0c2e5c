// The control that steps between the versions of a message or of an answer.

import { element, setText } from "./dom.js";
import { say } from "./notice.js";

export class Versions {
  #place = element("span");
  #buttons;
  #versions = []; // each is a list of turns
  #index = 0;

  /** `choose(turns)` shows a version. */
  constructor(noun, choose) {
    const button = (label, sign, step) => {
      const onclick = () => {
        const [index, { length }] = [this.#index + step, this.#versions];
        if (!this.#versions[index]) return;
        choose(this.#versions[index]);
        say(`Showing ${noun} ${index + 1} of ${length}.`);
      };
      return element("button", { className: "steps", ariaLabel: label, title: label, onclick }, [sign]);
    };
    this.#buttons = [button(`Previous ${noun}`, "‹", -1), button(`Next ${noun}`, "›", 1)];
    const properties = { className: "versions", role: "group", ariaLabel: `Versions of this ${noun}` };
    this.node = element("div", properties, [this.#buttons[0], this.#place, this.#buttons[1]]);
  }

  /** Returns the node, or null if there is only one version. */
  update(versions, shown) {
    [this.#versions, this.#index] = [versions, versions.findIndex((turns) => turns.includes(shown))];
    setText(this.#place, `${this.#index + 1} / ${versions.length}`);
    // Not `disabled`, which would drop the focus at the last step.
    this.#buttons[0].ariaDisabled = this.#index === 0;
    this.#buttons[1].ariaDisabled = this.#index === versions.length - 1;
    return versions.length > 1 ? this.node : null;
  }
}
