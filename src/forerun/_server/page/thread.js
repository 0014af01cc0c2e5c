// Shows a conversation's turns, and follows the end of it unless the reader has scrolled up.

import { byId, element, setChildren, setText } from "./dom.js";
import { lastFitted, leftOut } from "./prompt.js";
import { counted } from "./timeline.js";
import { TurnView } from "./turn.js";

const [scroller, thread] = [byId("scroller"), byId("thread")];
const toEnd = () => (scroller.scrollTop = scroller.scrollHeight);

let following = true;
let pressed = false; // scrolling now would pull a button from under the pointer
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
});
thread.addEventListener("pointerdown", () => (pressed = true));
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => (pressed = false));
}
// An edit and an earlier version are looked at where they are.
thread.addEventListener("focusin", ({ target }) => target.closest(".editor") && (following = false));
thread.addEventListener("click", ({ target }) => target.closest(".versions") && (following = false));
const resized = new ResizeObserver(() => following && !pressed && toEnd());
resized.observe(thread);
resized.observe(scroller);

const line = element("p", { className: "dropped" });
let views = []; // one for each place in the conversation `shown`
let shown = null;

/** `turns` is a path through the chat's tree, and `actions` is for TurnView. */
export function showThread(chat, turns, actions) {
  if (chat?.id !== shown) [views, shown] = [[], chat?.id];
  const skipped = leftOut(turns);
  views = turns.map((turn, index) => {
    const view = views[index] ?? new TurnView(actions);
    view.update(chat, turn, { last: index === turns.length - 1, isLeftOut: skipped.has(turn.id) });
    return view;
  });
  const nodes = views.map((view) => view.node);
  const { dropped, oversized } = lastFitted(turns) ?? {};
  if (dropped) {
    const reason = oversized ? "The server takes no more attachments at once" : "The context is full";
    setText(line, `${reason}: the model no longer sees the ${counted(dropped, "turn")} above.`);
    nodes.splice(dropped, 0, line);
  }
  if (line.nextElementSibling !== nodes[dropped + 1]) line.remove(); // so that no turn has to move
  setChildren(thread, nodes);
}

export function follow() {
  following = true;
  toEnd();
}
