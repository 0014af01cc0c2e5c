// The list of conversations.

import { byId, element, setChildren, setText } from "./dom.js";

let items = new Map(); // from a chat's id to its item, which outlasts a redraw and so keeps a click

export function showList(chats, current, { open, remove }) {
  const itemOf = ({ id, title }) => {
    const item = items.get(id) ?? element("li", {}, [
      element("button", { className: "open", dir: "auto", onclick: () => open(id) }),
      element("button", { className: "delete", title: "Delete", onclick: () => remove(id) }, ["×"]),
    ]);
    setText(Object.assign(item.firstChild, { title, ariaCurrent: id === current }), title);
    item.lastChild.ariaLabel = `Delete ${title}`;
    return [id, item];
  };
  items = new Map(chats.map(itemOf));
  setChildren(byId("chats"), [...items.values()]);
}

export function closeDrawer() {
  if (byId("sidebar").matches(":popover-open")) byId("sidebar").hidePopover();
}
