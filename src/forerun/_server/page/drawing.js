// Pictures on canvases. Unlike an <img>, a canvas needs no blob: in the content security policy,
// keeps only the pixels that it shows, and stays on an animation's first frame as the model does.

import { element } from "./dom.js";

let queue = Promise.resolve(); // one at a time, since a decoded photo is large

/** Resolves to what `use(bitmap)` returns, or to null if the browser cannot decode the picture. */
function decoded(blob, use) {
  const run = async () => {
    const bitmap = await createImageBitmap(blob);
    try {
      return use(bitmap);
    } finally {
      bitmap.close();
    }
  };
  return (queue = queue.then(run).catch(() => null));
}

/** A canvas of a picture's shape, with at most `longest` pixels on a side. */
export function canvasFor({ width, height }, longest) {
  const scaled = (side) => Math.max(1, Math.round(side * Math.min(1, longest / Math.max(width, height))));
  return element("canvas", { width: scaled(width), height: scaled(height) });
}

export function paint(canvas, source) {
  const context = canvas.getContext("2d");
  Object.assign(context, { imageSmoothingQuality: "high", globalCompositeOperation: "copy" });
  context.drawImage(source, 0, 0, canvas.width, canvas.height);
  return canvas;
}

export const sidesOf = (blob) => decoded(blob, ({ width, height }) => ({ width, height }));
export const drawn = (blob, longest) => decoded(blob, (bitmap) => paint(canvasFor(bitmap, longest), bitmap));
