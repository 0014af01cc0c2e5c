// Number fields. They are text fields, because a browser's own drops the keys that its language
// does not expect, and so reads "0,7" as 7. `step="any"` marks one that takes fractions.

const WHOLE = /^[+-]?\d+$/;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

/** The field's number, or NaN. In a whole number a comma or a point may group digits, so is refused. */
export function numberIn(field) {
  const text = field.value
    .normalize("NFKC")
    .trim()
    .replace(/[\u0660-\u0669\u06f0-\u06f9]/g, (digit) => digit.charCodeAt(0) % 16) // Arabic, Persian
    .replace("\u2212", "-")
    .replace(/[,\u066b]/, ".");
  const number = (field.step === "any" ? DECIMAL : WHOLE).test(text) ? Number(text) : NaN;
  return number >= Number(field.min) && number <= Number(field.max) ? number : NaN;
}

/** What the field takes, as a sentence. */
export function demandOf(field) {
  if (field.step === "any") return `Enter a number from ${field.min} to ${field.max}.`;
  const least = field.min >= 0 ? ` from ${field.min} up` : "";
  return `Enter a whole number${least}, as at most 15 digits.`;
}

/** Gives a field the arrow keys and the range that the role of a spin button promises. */
export function makeSpinButton(field) {
  Object.assign(field, { role: "spinbutton", ariaValueMin: field.min, ariaValueMax: field.max });
  field.addEventListener("keydown", (event) => {
    const sign = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (!sign) return;
    event.preventDefault();
    const from = numberIn(field) || 0;
    const next = field.step === "any" ? Number((from + sign / 10).toFixed(6)) : from + sign;
    field.value = Math.min(Math.max(next, field.min), field.max);
    field.dispatchEvent(new Event("input", { bubbles: true }));
  });
}
