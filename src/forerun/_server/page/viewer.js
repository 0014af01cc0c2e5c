// The dialog that shows an attachment larger.

import { isPicture, textOf } from "./attachments.js";
import { contentOf } from "./contents.js";
import { byId, element } from "./dom.js";
import { drawn } from "./drawing.js";
import { shownBytes } from "./limits.js";

const LONGEST = 4096; // pixels on a side, the most that every phone gives a canvas
const MOST_SHOWN = 200_000; // characters: a browser lays out much more only slowly

const [dialog, download] = [byId("viewer"), byId("viewer-download")];
const remark = (text) => element("p", {}, [text]);

async function bodyOf(file, blob) {
  if (!blob) return [remark("This browser no longer has the file. Attach it to any message to bring it back.")];
  if (isPicture(file)) {
    const canvas = await drawn(blob, LONGEST);
    if (!canvas) return [remark("This browser cannot show the picture.")];
    return [Object.assign(canvas, { role: "img", ariaLabel: file.name })];
  }
  const text = await textOf(blob);
  if (!text.trim()) return [remark("The file is empty.")];
  const shown = element("pre", { dir: "auto" }, [text.slice(0, MOST_SHOWN)]);
  return text.length > MOST_SHOWN ? [shown, remark("The rest is not shown here. The model gets all of it.")] : [shown];
}

export async function view(file) {
  const blob = await contentOf(file);
  const href = blob ? URL.createObjectURL(blob) : "";
  byId("viewer-body").replaceChildren(...(await bodyOf(file, blob)));
  byId("viewer-title").textContent = file.name;
  byId("viewer-facts").textContent = (file.width ? `${file.width} × ${file.height} · ` : "") + shownBytes(file.size);
  URL.revokeObjectURL(download.href); // that of the one before
  Object.assign(download, { href, download: file.name, hidden: !blob });
  if (!dialog.open) dialog.showModal();
  byId("viewer-body").scrollTo(0, 0);
}

byId("viewer-close").onclick = () => dialog.close();
dialog.onpointerdown = ({ target }) => target === dialog && dialog.close(); // only its backdrop is bare
