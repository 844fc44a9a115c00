// One turn of the conversation: the user's message, the model's reply, and how both are shown.

import { byId, element, showText } from "./dom.js";
import * as format from "./format.js";
import { renderMarkdown } from "./markdown.js";

/** A turn is plain data, so that it can be stored. `images` are data URLs. */
export function newTurn(text, images) {
  return {
    text,
    images,
    state: "running", // Then "stopped", "failed", or the API's finish reason.
    reasoning: "",
    answer: "",
    error: "",
    progress: null, // The last `prompt_progress`.
    timings: null, // The last `timings`.
    reasoningMs: 0,
  };
}

export function addChunk(turn, chunk) {
  const { delta } = chunk.choices[0];
  turn.progress = chunk.prompt_progress ?? turn.progress;
  turn.timings = chunk.timings ?? turn.timings;
  turn.reasoning += delta.reasoning_content ?? "";
  turn.answer += delta.content ?? "";
  if (delta.reasoning_content) turn.reasoningMs = turn.timings.predicted_ms;
}

/** Returns the turn as the API's messages. The reasoning is sent back, so that the prefix cache has the reply. */
export function messagesOf(turn) {
  // A message that the server has refused would make it refuse every later one too.
  if (turn.state === "failed" && !turn.timings) return [];
  const images = turn.images.map((url) => ({ type: "image_url", image_url: { url } }));
  const texts = turn.text ? [{ type: "text", text: turn.text }] : [];
  const question = { role: "user", content: images.length ? [...images, ...texts] : turn.text };
  if (turn.state === "running") return [question];
  return [question, { role: "assistant", content: turn.answer, reasoning_content: turn.reasoning || null }];
}

export function createTurnView(turn) {
  const view = byId("turn").content.firstElementChild.cloneNode(true);
  showText(view.querySelector(".user p"), turn.text);
  view.querySelector(".images").append(...turn.images.map((src) => element("img", { src, alt: "An attached image" })));
  updateTurnView(view, turn);
  return view;
}

export function updateTurnView(view, turn) {
  const part = (selector) => view.querySelector(selector);
  const isRunning = turn.state === "running";
  view.dataset.state = turn.state;

  part(".prefill").hidden = !isRunning || turn.timings !== null;
  if (turn.progress) {
    const { total, processed } = turn.progress;
    Object.assign(part("progress"), { max: total, value: processed });
    showText(part(".prefill span"), describeProgress(turn.progress));
  } else {
    showText(part(".prefill span"), "Waiting for the server");
  }

  part(".reasoning").hidden = !turn.reasoning;
  const thought = `Thought for ${format.duration(turn.reasoningMs / 1000)}`;
  showText(part("summary"), isRunning && !turn.answer ? "Thinking…" : thought);
  showText(part(".reasoning p"), turn.reasoning.trim());

  renderMarkdown(part(".answer"), turn.answer);
  showText(part(".notice"), noticeOf(turn));
  showText(part(".error"), turn.error && `Error: ${turn.error}`);
  showText(part(".speed"), turn.timings ? describeTimings(turn.timings) : "");
  part("[data-action=copy]").hidden = !turn.answer;
}

function noticeOf(turn) {
  if (turn.state === "stopped") return "Stopped.";
  if (turn.state === "length") return "The reply was cut short by the token limit, or by the end of the context.";
  return "";
}

function describeProgress(progress) {
  const { total, cache, processed, time_ms: milliseconds } = progress;
  const secondsLeft = processed > cache && ((total - processed) / (processed - cache)) * (milliseconds / 1000);
  const timeLeft = secondsLeft && `about ${format.duration(secondsLeft)} left`;
  return format.joined(`Reading the prompt: ${format.processedTokens(progress)}`, timeLeft);
}

function describeTimings(timings) {
  const cached = timings.cache_n ? ` (${format.count(timings.cache_n)} cached)` : "";
  const prompt = format.count(timings.prompt_n + timings.cache_n);
  return format.joined(
    timings.predicted_per_second && `${format.speed(timings.predicted_per_second)} tokens/s`,
    format.counted(timings.predicted_n, "token"),
    `prompt of ${prompt}${cached} in ${format.duration(timings.prompt_ms / 1000)}`,
  );
}
