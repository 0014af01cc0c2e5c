// What all conversations and tabs share: the theme, the tint, and the model that was last chosen.
// Their record is in format 1.

import { byId } from "./dom.js";
import * as storage from "./storage.js";

const KEY = "forerun.preferences";
const [theme, tint] = [byId("theme"), byId("tint")];

function apply() {
  document.documentElement.dataset.theme = theme.value;
  document.body.classList.toggle("tinted", tint.checked);
}

export function preferences() {
  const stored = storage.get(KEY);
  return { version: 1, theme: "system", tint: false, ...(stored?.version === 1 && stored) };
}

function show() {
  ({ theme: theme.value, tint: tint.checked } = preferences());
  apply();
}

export function prefer(changes) {
  apply();
  const isNewer = storage.get(KEY)?.version > 1;
  if (!isNewer) storage.put(KEY, { ...preferences(), ...changes });
}

export function startPreferences() {
  theme.onchange = () => prefer({ theme: theme.value });
  tint.onchange = () => prefer({ tint: tint.checked });
  storage.watch((key) => key === KEY && show());
  show();
}
