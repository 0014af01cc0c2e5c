// Which of the server's models a conversation talks to.

import { NEW, changeSetting, chatOf } from "./chats.js";
import { prefer, preferences } from "./preferences.js";
import { hasSeveral, listed, server } from "./server.js";
import { recall, remember } from "./storage.js";

// For this tab's new conversation. It stays put while other tabs choose for theirs.
let forNew = recall("model") ?? preferences().model;

function keepForNew(id) {
  forNew = id;
  remember("model", id ?? null);
}

/** The id that a conversation asks for. Without one, it gets the server's default. */
export function wantedBy(chat) {
  if (chat !== NEW) return chatOf(chat)?.model;
  return !server.models || listed(forNew) ? forNew : undefined;
}

/** The card of the model that answers. Only a server's sole model stands in for one that is gone. */
export function modelFor(wanted) {
  return listed(wanted) ?? (wanted && hasSeveral() ? undefined : server.models?.[0]);
}

export const modelOf = (chat) => modelFor(wantedBy(chat));

export function chooseModel(chat, id) {
  if (chat === NEW) keepForNew(id);
  else changeSetting(chat, "model", id);
  prefer({ model: id });
}

/** Gives the new conversation the model that was last chosen, in any tab. */
export const takeLastChosen = () => keepForNew(preferences().model);

/** A conversation that begins keeps the model that the picker showed. */
export function settleModel(chat) {
  const id = hasSeveral() ? modelOf(NEW).id : wantedBy(NEW);
  if (id) changeSetting(chat, "model", id);
}
