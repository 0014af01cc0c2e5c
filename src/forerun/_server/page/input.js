// How keys and clicks are read, wherever they land.

export const touch = matchMedia("(pointer: coarse)");

/** Makes Enter submit the form of this text area. */
export function submitOnEnter(area) {
  area.addEventListener("keydown", (event) => {
    // Safari ends a composition before it reports the Enter that ended it, with code 229.
    const composing = event.isComposing || event.keyCode === 229;
    const meansSend = event.ctrlKey || event.metaKey || !(event.shiftKey || touch.matches);
    if (event.key !== "Enter" || composing || !meansSend) return;
    event.preventDefault();
    if (!event.repeat) area.form.requestSubmit(); // a held key was pressed somewhere else
  });
}

export function fitHeight(area) {
  // The form keeps its height meanwhile, or the thread would shrink and lose its place.
  area.form.style.minHeight = `${area.form.offsetHeight}px`;
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight}px`;
  area.form.style.minHeight = "";
}

/**
 * A click often puts another button under the pointer: Stop for Send, or the next chat's ×. The
 * second half of a double click is not meant for it. Buttons of the class "steps" take every click.
 */
export function ignoreDoubleClicks() {
  let last = null;
  const isSecond = (event) => {
    // Not every browser counts taps.
    const near = last && Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY) < 12;
    const tapped = event.pointerType === "touch" && near && event.timeStamp - last.timeStamp < 350;
    return event.detail > 1 || tapped;
  };
  const check = (event) => {
    if (event.target.closest("button:not(.steps)") && isSecond(event)) {
      event.preventDefault();
      event.stopPropagation();
    }
    last = event;
  };
  addEventListener("click", check, { capture: true });
}
