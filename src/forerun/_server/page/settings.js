// The dialog for the system prompt and sampling. A field's name is its name in a request.
// Each change is stored as it is typed, and alone, so it undoes no other tab's change.

import { changeSetting, settingsOf } from "./chats.js";
import { modelOf } from "./choice.js";
import { byId, element, setText } from "./dom.js";
import { notify, withdraw } from "./notice.js";
import { demandOf, makeSpinButton, numberIn } from "./numbers.js";
import { canGuess, hasSeveral, nameOf, refreshServer } from "./server.js";

const [dialog, form] = [byId("settings"), byId("settings-form")];
const fields = [...form.elements].filter((field) => field.name);
const { speculate } = form.elements;
const isNumber = (field) => field instanceof HTMLInputElement;

let chat = null;
let first = {}; // the settings when the dialog opened
let cleared = []; // [field, text] for what "Clear all" has emptied
const touched = new Set(); // the fields that have been changed since

function valueOf(field) {
  if (isNumber(field)) return field.value.trim() ? numberIn(field) : null;
  return field.value || null;
}

function lackOfGuessing() {
  const model = modelOf(chat);
  if (!speculate.value || canGuess(model, speculate.value)) return "";
  const name = nameOf(model.id);
  if (speculate.value === "head") return `${name} has no draft head. Make one with forerun tune.`;
  if (speculate.value !== "draft") return `${name} cannot guess this way.`;
  if (hasSeveral()) return `${name} has no draft model. A preset can give it one.`;
  return "The server has no draft model. Start it with --draft-model.";
}

/** Shows what is wrong with a field, and returns whether its value can be taken. */
function check(field) {
  const value = valueOf(field);
  let problem = field === speculate ? lackOfGuessing() : Number.isNaN(value) ? demandOf(field) : "";
  // A choice made for another model is kept for its return.
  const waits = problem && field === speculate && value === first.speculate;
  if (waits) problem += " The default is used meanwhile.";
  field.setCustomValidity(waits ? "" : problem);
  field.ariaInvalid = !field.validity.valid;
  if (isNumber(field)) field.ariaValueNow = Number.isFinite(value) ? value : null;
  setText(byId(`${field.name}-problem`), problem);
  return field.validity.valid;
}

function keep(field) {
  touched.add(field);
  // "1.5" in a seed passes through "1", which was never meant.
  const value = check(field) ? valueOf(field) : (first[field.name] ?? null);
  if (value !== (settingsOf(chat)[field.name] ?? null)) changeSetting(chat, field.name, value);
}

/** Brings an open dialog up to date with other tabs and with the server. */
export function showSettings(id) {
  const settings = settingsOf(id);
  byId("open-settings").classList.toggle("changed", Object.keys(settings).length > 0);
  if (!dialog.open) return;
  if (id !== chat) return editSettings(id); // the conversation was deleted elsewhere
  for (const field of fields) {
    if (touched.has(field)) {
      const wasValid = field.validity.valid;
      if (check(field) !== wasValid) keep(field);
      continue;
    }
    first[field.name] = settings[field.name];
    const text = String(settings[field.name] ?? "");
    if (field.value !== text) field.value = text;
    check(field);
  }
}

/** The dialog stays open while a value is not valid. */
export function editSettings(id) {
  [chat, first, cleared] = [id, {}, []];
  byId("unclear").hidden = true;
  touched.clear();
  withdraw("settings");
  if (!dialog.open) dialog.showModal();
  showSettings(id);
  refreshServer({ asks: false }).catch(() => {}); // the header shows a failure
}

for (const field of fields) {
  const problem = element("small", { id: `${field.name}-problem`, className: "error", ariaLive: "polite" });
  field.parentElement.append(problem);
  if (isNumber(field)) makeSpinButton(field);
}
form.oninput = ({ target }) => keep(target);
form.onreset = (event) => {
  event.preventDefault();
  cleared.push(...fields.filter(({ value }) => value).map((field) => [field, field.value]));
  for (const field of fields) keep(Object.assign(field, { value: "" }));
  byId("unclear").hidden = !cleared.length;
};
byId("unclear").onclick = () => {
  for (const [field, value] of cleared.splice(0).reverse()) {
    if (!field.value) keep(Object.assign(field, { value }));
  }
  byId("unclear").hidden = true;
  fields[0].focus();
};
dialog.oncancel = (event) => form.reportValidity() || event.preventDefault();
dialog.onclose = () => {
  // A browser lets a second Esc through.
  const names = fields.filter((field) => !field.validity.valid).map((field) => field.name);
  if (names.length) notify("settings", `Not valid, and so left unchanged: ${names.join(", ")}.`);
};
dialog.onpointerdown = (event) => {
  const outside = event.clientX < dialog.getBoundingClientRect().left;
  if (event.target === dialog && outside) form.requestSubmit();
};
