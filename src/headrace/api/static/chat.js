// The conversation: sending, stopping, retrying and editing. It lasts as long as the browser's tab.

import { streamChat } from "./api.js";
import { restoreDraft, setRunning, startComposer } from "./composer.js";
import { byId, copyText } from "./dom.js";
import { requestFields } from "./settings.js";
import { tabStore } from "./storage.js";
import { addChunk, createTurnView, messagesOf, newTurn, updateTurnView } from "./turn.js";

const END_PIXELS = 8; // A view that is this close to the end counts as being there.

const scroller = byId("scroller");
const views = byId("turns"); // It has a child for each of `turns`.
const turns = tabStore.load("turns") ?? [];
let running = null; // The AbortController of the reply that is being generated.
let isFollowing = true;

const save = () => tabStore.save("turns", turns);

/** Keeps the end in view as a reply grows or the window shrinks, until the user scrolls up. */
function followEnd() {
  let lastTop = 0;
  scroller.onscroll = () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < END_PIXELS;
    if (isAtEnd || scroller.scrollTop < lastTop) isFollowing = isAtEnd;
    lastTop = scroller.scrollTop;
  };
  const observer = new ResizeObserver(() => isFollowing && (scroller.scrollTop = scroller.scrollHeight));
  observer.observe(scroller);
  observer.observe(views);
}

async function send(text, images) {
  const turn = newTurn(text, images);
  const view = createTurnView(turn);
  turns.push(turn);
  views.append(view);
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  running = new AbortController();
  const { signal } = running;
  setRunning(true);
  byId("announcer").textContent = "";

  let frame = null;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = null;
    updateTurnView(view, turn);
  };
  try {
    let finishReason = null;
    for await (const chunk of streamChat(requestFields(turns.flatMap(messagesOf)), signal)) {
      addChunk(turn, chunk);
      finishReason = chunk.choices[0].finish_reason;
      frame ??= requestAnimationFrame(draw);
    }
    turn.state = finishReason; // Only now, since an ended turn offers Retry.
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
  followEnd();
  startComposer(send);

  views.onclick = (event) => {
    const button = event.target.closest("button[data-action]");
    if (button) actions[button.dataset.action](button);
    // Whoever unfolds an ended reply's reasoning wants to read it from its start.
    if (event.target.closest("summary") && !running) isFollowing = false;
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
