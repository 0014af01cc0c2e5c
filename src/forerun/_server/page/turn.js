// Shows one place in a conversation: a message, its answer and their controls. The view stays when
// another version takes the place, so that the control that asked for it keeps the focus.

import { filesKey } from "./attachments.js";
import { isRunning, ownTurns } from "./chats.js";
import { Chips } from "./chips.js";
import { modelOf } from "./choice.js";
import { copyButton, element, morph, setChildren, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { digest } from "./ids.js";
import { Tinter, renderMarkdown } from "./markdown.js";
import { hasSeveral, nameOf } from "./server.js";
import { summary, timeline } from "./timeline.js";
import { Versions } from "./versions.js";
import { WaitView } from "./waiting.js";

const ENDINGS = {
  length: "Cut short by the token limit.",
  context: "Cut short: the context is full.",
  stopped: "Stopped.",
  edited: "Edited.",
};

class MessageView {
  #chips = new Chips();
  #text = element("div", { className: "user", dir: "auto" });
  #actions = element("div", { className: "actions" });
  #editor;
  #versions;
  #turn = null;
  #slot = "";
  node = element("div", { className: "question" });

  constructor(actions) {
    const ways = { "Send edit": (user, files) => actions.ask(this.#turn.parent, { user, files }) };
    this.#editor = new Editor("message", ways, actions.redraw, { takesFiles: true });
    this.#versions = new Versions("message", actions.choose);
  }

  update(chat, turn) {
    if (turn.id !== this.#turn?.id) {
      const files = turn.files?.length ? [filesKey(turn.files)] : [];
      this.#slot = `message.${digest(turn.parent, turn.user, ...files)}`; // the same for each of its answers
      this.#chips.update(turn.files ?? []);
      setText(this.#text, turn.user);
    }
    this.#turn = turn;
    const editing = this.#editor.update({ chat: chat.id, slot: this.#slot, text: turn.user, files: turn.files });
    const versions = this.#versions.update(chat.tree.messages(turn), turn);
    setChildren(this.#actions, [versions, this.#editor.opener]);
    setChildren(this.node, editing ? [this.#editor.node] : [this.#chips.node, turn.user && this.#text, this.#actions]);
  }
}

class AnswerView {
  #thoughts = element("div", { dir: "auto" }, [element("span")]);
  #reasoning = element("details", { className: "reasoning" }, [
    element("summary", {}, ["Thinking"]),
    this.#thoughts,
  ]);
  #text = element("div", { className: "markdown" });
  #remark = element("p");
  #dot = element("div", { className: "working" });
  #progress = element("div", { className: "progress" });
  #foot = element("div", { className: "foot" });
  #wait = new WaitView();
  #writer = element("b", { className: "writer" });
  #figures = element("span");
  #summary = element("span", { className: "summary" });
  #actions = element("div", { className: "actions" });
  #copy = copyButton(() => this.#turn.answer.content);
  #retry = element("button");
  #editor;
  #versions;
  #turn = null;
  #drawn = {}; // { content, reasoning, thinking, timeline } as they are on the page
  node = element("div", { className: "answer" });

  constructor(actions) {
    const ways = {
      "Save and continue": (text) => actions.rewrite(this.#turn, text, true),
      Save: (text) => actions.rewrite(this.#turn, text, false),
    };
    this.#editor = new Editor("answer", ways, actions.redraw);
    this.#versions = new Versions("answer", actions.choose);
    this.#retry.onclick = () => actions.ask(this.#turn.parent, this.#turn);
  }

  update(chat, turn, place) {
    if (turn.id !== this.#turn?.id) {
      this.#drawn = {};
      this.#text.replaceChildren();
    }
    this.#turn = turn;
    const [{ answer }, running] = [turn, isRunning(turn)];
    this.#drawText(answer, running && !answer.content);
    this.node.ariaBusy = running;

    const versions = this.#versions.update(chat.tree.answers(turn).map((one) => [one]), turn);
    const target = { chat: chat.id, slot: `answer.${turn.id}`, text: answer.content };
    const remarks = this.#drawRemark(running, place) && this.#remark;
    if (this.#editor.update(target)) {
      setChildren(this.node, [this.#reasoning, this.#editor.node]);
    } else if (running) {
      setChildren(this.#progress, [this.#dot, this.#wait.update(turn), remarks, versions]);
      setChildren(this.node, [this.#reasoning, this.#text, this.#progress]);
    } else {
      this.#drawFoot(answer, versions, place.last, modelOf(chat.id));
      setChildren(this.node, [this.#reasoning, this.#text, remarks, this.#foot]);
    }
  }

  #drawText({ content, reasoning, guessed }, thinking) {
    const drawn = this.#drawn;
    if (reasoning !== drawn.reasoning) {
      this.#reasoning.hidden = !reasoning.trim();
      const nodes = new Tinter(reasoning, guessed.reasoning).nodes(reasoning);
      morph(this.#thoughts.firstChild, element("span", {}, nodes));
    }
    if (content !== drawn.content) renderMarkdown(this.#text, content, guessed.content);
    if (thinking !== drawn.thinking) this.#reasoning.open = thinking;
    Object.assign(drawn, { content, reasoning, thinking });
  }

  /** Returns the remark's text, if there is one. */
  #drawRemark(running, { last, isLeftOut }) {
    const { error, outage, finish, content, unseen } = this.#turn.answer;
    let text = error ?? ENDINGS[finish] ?? "";
    // The chat has gone on, so the server is back, and this message went with the next.
    const over = outage && !last;
    if (over) text = content ? "Broken off." : "No answer of its own. It goes with the next message.";
    const reason = error && !outage ? error : "It did not fit in the context.";
    if (isLeftOut) text = `Left out: the model does not see this message. ${reason}`;
    else if (Array.isArray(unseen)) text = `${text} The model did not get ${unseen.join(", ")}.`.trim();
    if (running) text = ownTurns.has(this.#turn.id) ? "" : "Being written in another tab.";
    this.#remark.className = error && !over ? "remark error" : "remark";
    setText(this.#remark, text);
    return text;
  }

  /** `next` is the model that another answer would come from. */
  #drawFoot({ content, timings, seed, model, begun }, versions, last, next) {
    const writers = [begun, model].flat().filter((id) => typeof id === "string");
    if (timings) this.#drawn.timeline ??= timeline(timings);
    setText(Object.assign(this.#writer, { title: writers.join(", then ") }), writers.map(nameOf).join(", then "));
    setText(this.#figures, timings ? `${model ? " · " : ""}${summary(timings, seed)}` : "");
    setChildren(this.#summary, [model && this.#writer, timings && this.#figures]);
    const other = hasSeveral() && model && next && next.id !== model ? ` with ${nameOf(next.id)}` : "";
    setText(this.#retry, last ? `Retry${other}` : "Answer again");
    const ofText = content ? [this.#copy, this.#editor.opener] : [];
    setChildren(this.#actions, [versions, ...ofText, this.#retry]);
    setChildren(this.#foot, [timings && this.#drawn.timeline, (timings || model) && this.#summary, this.#actions]);
  }
}

export class TurnView {
  #views;

  /** `actions` is { ask(parent, message), rewrite(turn, text, continues), choose(turns), redraw() }. */
  constructor(actions) {
    this.#views = [new MessageView(actions), new AnswerView(actions)];
    this.node = element("article", {}, this.#views.map((view) => view.node));
  }

  /** `place` is { last, isLeftOut }. */
  update(chat, turn, place) {
    for (const view of this.#views) view.update(chat, turn, place);
    this.node.classList.toggle("left-out", place.isLeftOut);
  }
}
