// The conversation: sending, stopping, retrying and editing. It lasts as long as the browser's tab.

import { streamChat } from "./api.js";
import { restoreDraft, setRunning, startComposer } from "./composer.js";
import { byId, copyText } from "./dom.js";
import { requestFields } from "./settings.js";
import { tabStore } from "./storage.js";
import { addChunk, createTurnView, messagesOf, newTurn, updateTurnView } from "./turn.js";

const FOLLOW_PIXELS = 60; // The view follows a growing reply unless the user has scrolled further up than this.

const scroller = byId("scroller");
const views = byId("turns"); // It has a child for each of `turns`.
const turns = tabStore.load("turns") ?? [];
let running = null; // The AbortController of the reply that is being generated.

const save = () => tabStore.save("turns", turns);
const scrollToEnd = () => (scroller.scrollTop = scroller.scrollHeight);

async function send(text, images) {
  const turn = newTurn(text, images);
  const view = createTurnView(turn);
  turns.push(turn);
  views.append(view);
  scrollToEnd();
  running = new AbortController();
  const { signal } = running;
  setRunning(true);
  byId("announcer").textContent = "";

  let frame = null;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = null;
    const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
    updateTurnView(view, turn);
    if (isFollowing) scrollToEnd();
  };
  try {
    for await (const chunk of streamChat(requestFields(turns.flatMap(messagesOf)), signal)) {
      addChunk(turn, chunk);
      frame ??= requestAnimationFrame(draw);
    }
  } catch (error) {
    turn.state = signal.aborted ? "stopped" : "failed";
    // `fetch` reports every failure of the network as a TypeError, whose message differs between browsers.
    if (!signal.aborted) turn.error = error instanceof TypeError ? "the server cannot be reached" : error.message;
  }
  running = null;
  setRunning(false);
  draw();
  save();
  byId("announcer").textContent = view.querySelector(".answer").textContent;
}

function removeLastTurn() {
  views.lastElementChild.remove();
  const turn = turns.pop();
  save();
  return turn;
}

// The style sheet shows Edit and Retry only on the last turn, and only once it has ended.
const actions = {
  copy(button) {
    const index = [...views.children].indexOf(button.closest(".turn"));
    copyText(button, turns[index].answer);
  },
  "copy-code"(button) {
    copyText(button, button.closest("figure").querySelector("code").textContent);
  },
  edit() {
    const { text, images } = removeLastTurn();
    restoreDraft(text, images);
  },
  retry() {
    const { text, images } = removeLastTurn();
    send(text, images);
    byId("stop").focus();
  },
};

export function startChat() {
  for (const turn of turns) {
    if (turn.state === "running") turn.state = "stopped"; // The page was reloaded in the middle of this reply.
    views.append(createTurnView(turn));
  }
  scrollToEnd();
  startComposer(send);

  views.onclick = (event) => {
    const button = event.target.closest("button[data-action]");
    if (button) actions[button.dataset.action](button);
  };
  byId("stop").onclick = () => running?.abort();
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
  };
  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    turns.length = 0;
    views.replaceChildren();
    save();
    byId("input").focus();
  });
  window.onpagehide = save;
}
