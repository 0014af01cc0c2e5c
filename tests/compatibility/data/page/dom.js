// Making elements. Strings only ever become text nodes, never HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

export function copyButton(text) {
  const button = element("button", {}, ["Copy"]);
  button.onclick = async () => {
    button.textContent = (await copy(text)) ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, only the older way is allowed.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}

/** One line above the message box, perhaps with a button. */
export function notify(text, label = "", action = null) {
  const notice = byId("notice");
  const close = () => {
    if (notice.contains(document.activeElement)) byId("message").focus();
    notice.hidden = true;
  };
  notice.hidden = false;
  byId("notice-text").textContent = text;
  byId("notice-close").onclick = close;
  Object.assign(byId("notice-action"), { textContent: label, hidden: !action }).onclick = () => {
    close();
    action();
  };
}
