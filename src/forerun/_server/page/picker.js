// The header's model: its name, or a list to pick from, with its context and its state.

import { modelFor, wantedBy } from "./choice.js";
import { byId, element, setChildren, setText } from "./dom.js";
import { say } from "./notice.js";
import { hasSeveral, lackOfModels, listed, nameOf, roomOf, server, stateOf } from "./server.js";

const STATES = { unloaded: "Not loaded", waiting: "Waiting to load", loading: "Loading…" };
const TROUBLES = { key: "Needs a key", offline: "Offline" };

const picker = byId("picker");
let options = new Map(); // from an id to its option, which outlasts a redraw of an open list
let sole = null; // the id and the room of a server's only model, when that was last loaded

const contextOf = (model) => (model && roomOf(model) ? `${roomOf(model).toLocaleString("en")} tokens` : "");

function showOptions(id) {
  const optionOf = (value) => {
    const [option, model] = [options.get(value) ?? element("option", { value, title: value }), listed(value)];
    // The chosen model's state is beside the list.
    const remark = !model ? " (gone)" : value !== id && stateOf(model) === "loaded" ? " (loaded)" : "";
    setText(option, nameOf(value) + remark);
    option.disabled = !model;
    return [value, option];
  };
  const ids = server.models.map((model) => model.id);
  options = new Map((listed(id) ? ids : [id, ...ids]).map(optionOf));
  setChildren(picker, [...options.values()]);
  if (picker.value !== id) picker.value = id;
}

/** `last` is the id of the model that wrote the last answer on the page. */
function noteOn(wanted, model, last) {
  if (server.trouble || !server.models) return "";
  if (server.starting) return `The server is ${server.starting}. A message that you send waits for it.`;
  if (lackOfModels()) return lackOfModels();
  if (!wanted || listed(wanted)) return "";
  const gone = `The server no longer has ${nameOf(wanted)}.`;
  if (!model) return `${gone} Choose another model to go on.`;
  return last === model.id ? "" : `${gone} Its only model, ${nameOf(model.id)}, answers from here on.`;
}

function showNote(text) {
  if (text && text !== byId("model-note").textContent) say(text);
  setText(Object.assign(byId("model-note"), { hidden: !text }), text);
}

function announceRestart(model) {
  if (hasSeveral() || !model || stateOf(model) !== "loaded") return;
  const now = `${nameOf(model.id)}, with a context of ${contextOf(model)}`;
  if (sole && sole !== now) say(`The server now runs ${now}.`);
  sole = now;
}

export function showModel(chat, turns) {
  const wanted = wantedBy(chat);
  const model = modelFor(wanted);
  const id = model?.id ?? (server.models && wanted) ?? "";
  setText(Object.assign(byId("model"), { title: id, className: hasSeveral() ? "unseen" : "" }), nameOf(id));
  Object.assign(picker, { hidden: !hasSeveral(), title: id, ariaInvalid: !model });
  if (hasSeveral()) showOptions(id);
  byId("context").className = server.trouble ? "error" : "";
  setText(byId("context"), TROUBLES[server.trouble] ?? contextOf(model));
  setText(byId("model-state"), (!server.trouble && model && STATES[stateOf(model)]) || "");
  announceRestart(model);
  showNote(noteOn(wanted, model, turns.findLast(({ answer }) => answer.model)?.answer.model));
}

export function startPicker(choose) {
  picker.onchange = () => choose(picker.value);
}
