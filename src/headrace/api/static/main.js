// Starts the page, and polls the server's status for as long as the page is visible.

import { fetchStatus } from "./api.js";
import { startChat } from "./chat.js";
import { setTakesImages } from "./composer.js";
import { byId } from "./dom.js";
import { startSettings } from "./settings.js";
import { showOffline, showStatus } from "./status.js";

const POLL_MS = 1000;

/** A narrow screen has room for only one of the two views. */
function showView(view) {
  document.body.dataset.view = view;
  for (const button of document.querySelectorAll("nav button")) button.ariaPressed = button.dataset.view === view;
}

async function refreshStatus() {
  const status = await fetchStatus().catch(() => null);
  if (!status) return showOffline();
  setTakesImages(status.takes_images);
  showStatus(status);
}

async function poll() {
  try {
    if (!document.hidden) await refreshStatus();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

for (const button of document.querySelectorAll("nav button")) button.onclick = () => showView(button.dataset.view);
byId("new-chat").addEventListener("click", () => showView("chat"));
byId("api-url").textContent = new URL("v1", location.href).href;
startSettings();
startChat();
poll();
