// Calls the server, and asks for the API key when the server wants one.

import { byId } from "./dom.js";
import { deviceStore, tabStore } from "./storage.js";

const STATUS_TIMEOUT_MS = 10_000;

let apiKey = tabStore.load("key") ?? deviceStore.load("key");
let keyQuestion = null; // While the dialog is open, every call that gets a 401 waits for this promise.

export const hasKey = () => apiKey !== null;

export function setKey(key, isRemembered = false) {
  apiKey = key;
  tabStore.save("key", key);
  deviceStore.save("key", isRemembered ? key : null);
}

function askForKey() {
  keyQuestion ??= new Promise((resolve) => {
    const dialog = byId("key");
    const form = dialog.querySelector("form");
    byId("key-error").hidden = !hasKey();
    // Nothing works without the key, so Escape does not dismiss the dialog.
    dialog.onclose = () => keyQuestion && dialog.showModal();
    form.onsubmit = () => {
      setKey(form.elements.key.value.trim(), form.elements.remember.checked);
      form.elements.key.value = "";
      keyQuestion = null;
      resolve();
    };
    dialog.showModal();
  });
  return keyQuestion;
}

/** `makeOptions` is called for each attempt, so that a timeout does not run while the user types the key. */
async function call(path, makeOptions) {
  for (;;) {
    const sentKey = apiKey;
    const headers = { "Content-Type": "application/json" };
    // This header, and not Authorization, which a reverse proxy may use for its own login. The server compares UTF-8.
    if (sentKey) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(sentKey));
    const response = await fetch(path, { headers, ...makeOptions() });
    if (response.ok) return response;
    if (response.status !== 401) throw await refusal(response);
    if (sentKey === apiKey) await askForKey();
  }
}

async function refusal(response) {
  const body = await response.json().catch(() => null); // A proxy's error is not JSON.
  let message = body?.error?.message ?? `the answer was ${response.status} ${response.statusText}`;
  if (response.status === 403) message += `. Start the server with --api-key, or --allowed-origins ${location.origin}`;
  return new Error(message);
}

export async function fetchStatus() {
  const response = await call("status", () => ({ signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) }));
  return response.json();
}

/** Yields the chunks of a streamed chat completion. It throws if the stream fails, or ends too early. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, return_progress: true, timings_per_token: true });
  const response = await call("v1/chat/completions", () => ({ method: "POST", body, signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new Error("the connection was lost");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
