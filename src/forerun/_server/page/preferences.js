// The theme and the tint, which all conversations and tabs share. Their record is in format 1.

import { byId } from "./dom.js";
import * as storage from "./storage.js";

const KEY = "forerun.preferences";
const [theme, tint] = [byId("theme"), byId("tint")];

function apply() {
  document.documentElement.dataset.theme = theme.value;
  document.body.classList.toggle("tinted", tint.checked);
}

function preferences() {
  const stored = storage.get(KEY);
  return { version: 1, theme: "system", tint: false, ...(stored?.version === 1 && stored) };
}

function show() {
  ({ theme: theme.value, tint: tint.checked } = preferences());
  apply();
}

function change(changes) {
  apply();
  const isNewer = storage.get(KEY)?.version > 1;
  if (!isNewer) storage.put(KEY, { ...preferences(), ...changes });
}

export function startPreferences() {
  theme.onchange = () => change({ theme: theme.value });
  tint.onchange = () => change({ tint: tint.checked });
  storage.watch((key) => key === KEY && show());
  show();
}
