// Markdown to DOM nodes. marked only cuts the text into tokens; every node is made here.

import { copyButton, element } from "./dom.js";
import { Marked } from "./marked.esm.js";

// With these rules off, HTML and link definitions are ordinary text, and so stay in sight.
const parser = new Marked({ breaks: true, tokenizer: { html() {}, tag() {}, def() {} } });
const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
const ENTITY = /(&[A-Za-z][A-Za-z0-9]{1,31};)/;

/** Finds each piece of shown text in the source, in order, to mark what was guessed. */
export class Tinter {
  /** `ranges` are ascending [start, end) offsets in `source`. */
  constructor(source, ranges, offset = 0) {
    Object.assign(this, { source, ranges, offset });
  }

  /** Moves past some text, and returns where it starts, or -1. */
  pass(text) {
    const start = this.source.indexOf(text, this.offset);
    if (start >= 0) this.offset = start + text.length;
    return start;
  }

  nodes(text) {
    // Line by line, because the lexer takes indentation and quote marks off each.
    return text.split(/(\n)/).flatMap((line) => this.#line(line));
  }

  #line(line) {
    const start = this.pass(line);
    if (start < 0 || !line) return [line];
    const nodes = [];
    let done = 0;
    for (const [from, to] of this.ranges) {
      if (to <= start) continue;
      if (from >= start + line.length) break;
      const first = Math.max(from - start, 0);
      const guess = element("span", { className: "guessed" }, [line.slice(first, to - start)]);
      nodes.push(line.slice(done, first), guess);
      done = to - start;
    }
    return [...nodes, line.slice(done)];
  }
}

const drawn = new WeakMap(); // from a block's node to its source

/** Fills `parent`, leaving alone the blocks that have not changed, and any selection in them. */
export function renderMarkdown(parent, source, guessed) {
  try {
    const blocks = parser.lexer(source).filter((token) => token.type !== "space");
    const finder = new Tinter(source, guessed);
    blocks.forEach((token, index) => {
      const [before, start] = [finder.offset, finder.pass(token.raw)];
      const old = parent.children[index];
      if (old && drawn.get(old) === token.raw) return;
      const tinter = new Tinter(source, guessed, start < 0 ? before : start);
      const block = build(token, tinter);
      const node = block instanceof Element ? block : element("p", {}, block);
      node.dir = "auto";
      drawn.set(node, token.raw);
      old ? old.replaceWith(node) : parent.append(node);
    });
    while (parent.children.length > blocks.length) parent.lastChild.remove();
  } catch {
    // Nested too deeply for the stack.
    parent.replaceChildren(element("p", { className: "literal" }, [source]));
  }
}

function build(token, tinter) {
  const inner = (owner = token) => owner.tokens.flatMap((child) => build(child, tinter));
  switch (token.type) {
    case "space":
      return [];
    case "paragraph":
      return element("p", {}, inner());
    case "heading": // h1 is the page's own
      return element(`h${Math.min(token.depth + 1, 6)}`, {}, inner());
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return element(token.type, {}, inner());
    case "br":
    case "hr":
      return element(token.type);
    case "list": {
      const items = token.items.map((item) => element("li", {}, inner(item)));
      if (!token.ordered) return element("ul", {}, items);
      return element("ol", { start: token.start }, items);
    }
    case "checkbox":
      return element("input", { type: "checkbox", checked: token.checked, disabled: true });
    case "codespan":
      return element("code", {}, tinter.nodes(token.text));
    case "code":
      return codeBlock(token, tinter);
    case "table":
      return table(token, inner);
    case "link":
      return link(token, inner(), tinter);
    case "image": // never fetched: its address could carry the conversation away
      return link(token, ["Image: ", ...tinter.nodes(token.text || token.href)], tinter);
    case "escape":
      return tinter.nodes(token.text);
    case "text":
      if (token.tokens) return inner();
      return token.text.split(ENTITY).flatMap((part, index) =>
        index % 2 ? character(part) : tinter.nodes(part),
      );
    default:
      return tinter.nodes(token.raw);
  }
}

/** The browser knows the names. ENTITY lets nothing but letters and digits reach it. */
function character(entity) {
  return new DOMParser().parseFromString(`<body>${entity}`, "text/html").body.textContent;
}

function codeBlock(token, tinter) {
  const language = token.lang ?? "";
  tinter.pass(language);
  return element("figure", {}, [
    element("figcaption", {}, [element("span", {}, [language]), copyButton(token.text)]),
    element("pre", {}, [element("code", {}, tinter.nodes(token.text))]),
  ]);
}

function table(token, inner) {
  const cell = (data) => {
    const node = element(data.header ? "th" : "td", {}, inner(data));
    node.style.textAlign = data.align ?? "";
    return node;
  };
  const row = (cells) => element("tr", {}, cells.map(cell));
  const head = element("thead", {}, [row(token.header)]);
  const body = element("tbody", {}, token.rows.map(row));
  return element("div", { className: "table" }, [element("table", {}, [head, body])]);
}

function link(token, children, tinter) {
  if (token.raw.endsWith(")") && !token.autolink) tinter.pass(")");
  const href = token.href.replaceAll("&amp;", "&");
  if (!URL.canParse(href) || !SAFE_PROTOCOLS.includes(new URL(href).protocol)) return [token.raw];
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}
