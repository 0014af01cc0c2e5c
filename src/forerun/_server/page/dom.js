// Making and changing elements. Strings only ever become text nodes, never HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

/** Leaves equal text alone, and any selection in it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Nodes that stay are not moved, which would drop their focus and selection. */
export function setChildren(parent, children) {
  const wanted = new Set(children.filter(Boolean));
  for (const node of [...parent.children]) if (!wanted.has(node)) node.remove();
  [...wanted].forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

/**
 * Makes `old` look like `fresh`, and returns the one that is left in the document. A click counts
 * only if its element lasts from press to release, so elements are kept wherever they can be.
 */
export function morph(old, fresh) {
  if (old instanceof Text && fresh instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
  } else if (!old.cloneNode().isEqualNode(fresh.cloneNode()) || old.checked !== fresh.checked) {
    old.replaceWith(fresh);
    return fresh;
  } else if (!(old instanceof HTMLButtonElement)) {
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    freshes.forEach((node, index) => (olds[index] ? morph(olds[index], node) : old.append(node)));
    for (const node of olds.slice(freshes.length)) node.remove();
  }
  return old;
}

/** `textOf(button)` is asked at the click, since the text may still be growing. */
export function copyButton(textOf) {
  const button = element("button", {}, ["Copy"]);
  button.onclick = async () => {
    button.textContent = (await copy(textOf(button))) ? "Copied" : "Could not copy";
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
