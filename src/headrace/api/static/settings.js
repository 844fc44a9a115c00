// The settings dialog. A field that is left empty is not sent, so the server's default applies.

import { hasKey, setKey } from "./api.js";
import { byId } from "./dom.js";
import { deviceStore } from "./storage.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");

/** Returns the fields of a chat request that has these messages. */
export function requestFields(messages) {
  const { system, temperature, max_tokens: maxTokens, reasoning_effort: effort } = form.elements;
  return {
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    temperature: temperature.value ? temperature.valueAsNumber : null,
    max_tokens: maxTokens.value ? maxTokens.valueAsNumber : null,
    reasoning_effort: effort.value || null,
  };
}

export function startSettings() {
  const saved = deviceStore.load("settings") ?? {};
  for (const field of form.querySelectorAll("[name]")) field.value = saved[field.name] ?? "";
  form.oninput = () => deviceStore.save("settings", Object.fromEntries(new FormData(form)));
  byId("open-settings").onclick = () => {
    byId("forget-key").hidden = !hasKey();
    dialog.showModal();
  };
  byId("forget-key").onclick = () => {
    setKey(null);
    dialog.close();
  };
}
