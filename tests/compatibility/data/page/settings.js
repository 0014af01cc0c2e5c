// The dialog for the system prompt and sampling. A field's name is its name in a request.

import { byId } from "./dom.js";

const [dialog, form] = [byId("settings"), byId("settings-form")];
const fields = [...form.elements].filter((field) => field.name && field.name !== "system");

/** However the dialog is closed, its values are kept; it stays open while one is not valid. */
export function editSettings(chat, done) {
  form.elements.system.value = chat.system;
  for (const field of fields) field.value = chat.settings[field.name] ?? "";
  const keep = () => {
    const given = fields.filter((field) => field.value !== "" && field.validity.valid);
    const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
    const settings = Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
    done({ system: form.elements.system.value, settings });
  };
  form.onsubmit = keep;
  dialog.oncancel = (event) => {
    if (!form.reportValidity()) event.preventDefault();
    keep();
  };
  dialog.onpointerdown = (event) => {
    const outside = event.clientX < dialog.getBoundingClientRect().left;
    if (event.target === dialog && outside) form.requestSubmit();
  };
  dialog.showModal();
}
