// Shows a conversation's turns, and follows the end of it unless the reader has scrolled up.

import { byId, copyButton, element } from "./dom.js";
import { Tinter, renderMarkdown } from "./markdown.js";
import { counted, summary, timeline } from "./timeline.js";

const [scroller, thread] = [byId("scroller"), byId("thread")];
const toEnd = () => (scroller.scrollTop = scroller.scrollHeight);

let following = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
});
const resized = new ResizeObserver(() => following && toEnd());
resized.observe(thread);
resized.observe(scroller);

const views = new WeakMap(); // from an answer to its AnswerView

class AnswerView {
  #thoughts = element("div", { dir: "auto" });
  #reasoning = element("details", { className: "reasoning" }, [
    element("summary", {}, ["Thinking"]),
    this.#thoughts,
  ]);
  #text = element("div", { className: "markdown" });
  #end = element("div");
  #state = null;
  node = element("div", { className: "answer" }, [this.#reasoning, this.#text, this.#end]);

  constructor(answer) {
    this.answer = answer;
  }

  /** `retry` is null unless this is the last answer. */
  update(running, retry) {
    const { answer } = this;
    const thinking = running && !answer.content;
    const state = `${running} ${thinking} ${Boolean(retry)}`;
    if (state === this.#state && !running) return;
    this.#reasoning.hidden = !answer.reasoning.trim();
    if (this.#thoughts.textContent !== answer.reasoning) {
      const nodes = new Tinter(answer.reasoning, answer.guessed.reasoning).nodes(answer.reasoning);
      this.#thoughts.replaceChildren(element("span", {}, nodes));
    }
    renderMarkdown(this.#text, answer.content, answer.guessed.content);
    if (state === this.#state) return;
    this.#state = state;
    this.#reasoning.open = thinking;
    this.node.ariaBusy = running;
    const ending = running ? element("div", { className: "working" }) : this.#foot(retry);
    this.#end.replaceChildren(ending);
  }

  #foot(retry) {
    const { content, error, finish, timings, seed } = this.answer;
    const remark = error ?? { length: "Cut short by the token limit.", stopped: "Stopped." }[finish];
    return element("div", {}, [
      remark && element("p", { className: error ? "remark error" : "remark" }, [remark]),
      element("div", { className: "foot" }, [
        timings && timeline(timings),
        timings && element("span", { className: "summary" }, [summary(timings, seed)]),
        element("div", { className: "actions" }, [
          content && copyButton(content),
          retry && element("button", { onclick: retry }, ["Retry"]),
        ]),
      ]),
    ]);
  }
}

function viewOf(turn) {
  if (!views.has(turn.answer)) {
    const view = new AnswerView(turn.answer);
    const question = element("div", { className: "user", dir: "auto" }, [turn.user]);
    views.set(turn.answer, { view, article: element("article", {}, [question, view.node]) });
  }
  return views.get(turn.answer);
}

export function showThread(chat, running, retry) {
  const nodes = chat.turns.map((turn) => {
    const { view, article } = viewOf(turn);
    const last = turn === chat.turns.at(-1);
    view.update(running && last, last ? retry : null);
    return article;
  });
  if (chat.dropped) {
    const text = `The context is full: the model no longer sees the ${counted(chat.dropped, "turn")} above.`;
    nodes.splice(chat.dropped, 0, element("p", { className: "dropped" }, [text]));
  }
  // Nodes that stay are not moved, which would drop their focus and selection.
  const wanted = new Set(nodes);
  for (const node of [...thread.children]) if (!wanted.has(node)) node.remove();
  nodes.forEach((node, index) => {
    if (thread.children[index] !== node) thread.insertBefore(node, thread.children[index] ?? null);
  });
}

export function follow() {
  following = true;
  toEnd();
}
