// The live view of the server. It shows what GET /status says.

import { byId, element, updateChildren } from "./dom.js";
import * as format from "./format.js";

const MEMORY_USES = {
  weights: "Weights",
  expert_cache: "Expert cache",
  scratch: "Scratch",
  requests: "Running requests",
  prefix_cache: "Prefix cache",
  free: "Free for context",
};

function showHealth(health) {
  byId("health").textContent = health;
  byId("health").dataset.state = health;
  byId("server").classList.toggle("stale", health === "offline");
}

export function showOffline() {
  showHealth("offline");
}

export function showStatus(status) {
  const setText = (id, text) => updateChildren(byId(id), [new Text(text)]);
  const { totals, queue } = status;
  showHealth(status.status);
  byId("server").classList.remove("empty");
  const shortName = status.model.replace(/^.*\/(?=.)/, ""); // Without its owner or its folders.
  setText("model", shortName);
  document.title = `${shortName} · Headrace`;

  const means = {
    prefill: (totals.prompt_tokens - totals.cached_tokens) / totals.prefill_seconds,
    decode: totals.decoded_tokens / totals.decode_seconds,
  };
  for (const [phase, mean] of Object.entries(means)) {
    setText(`${phase}-speed`, status.speed[phase] ? format.speed(status.speed[phase]) : "–");
    setText(`${phase}-mean`, Number.isFinite(mean) ? `${format.speed(mean)} on average` : "none yet");
  }

  const numRunning = queue.prefill + queue.decode;
  setText("queue", `${format.count(numRunning)} running, ${format.count(queue.waiting)} waiting`);
  const cards = status.requests.map(requestCard);
  const numUnlisted = numRunning + queue.waiting - cards.length;
  if (numUnlisted) cards.push(element("li", {}, element("small", {}, `and ${format.count(numUnlisted)} more`)));
  updateChildren(byId("requests"), cards);

  const uses = Object.keys(MEMORY_USES).filter((use) => use !== "expert_cache" || status.memory[use]);
  setText("memory-total", format.size(uses.reduce((sum, use) => sum + status.memory[use], 0)));
  updateChildren(byId("memory-bar"), uses.map((use) => memorySegment(use, status.memory[use])));
  updateChildren(byId("memory"), uses.map((use) => row(MEMORY_USES[use], format.size(status.memory[use]), use)));

  setText("uptime", format.duration(status.uptime_seconds));
  updateChildren(byId("totals"), totalRows(totals));
  updateChildren(byId("workers"), status.workers.map(workerCard));
  const context = `context of ${format.counted(status.max_model_len, "token")}`;
  setText("about", format.joined(status.model, context, `Headrace ${status.version}`));
}

function row(name, value, memoryUse) {
  const swatch = memoryUse ? [element("i", { className: memoryUse })] : [];
  return element("div", {}, element("dt", {}, ...swatch, name), element("dd", {}, value));
}

function card(state, name, figure, ...details) {
  const badge = element("span", { className: "badge" }, state);
  badge.dataset.state = state;
  const title = element("span", { className: "name", title: name }, name);
  return element("li", {}, element("div", {}, badge, title, element("span", {}, figure)), ...details);
}

function memorySegment(use, bytes) {
  const segment = element("i", { className: use, hidden: !bytes });
  segment.style.flexGrow = bytes / 1e6;
  return segment;
}

function requestCard(request) {
  const { state, id, prompt_progress: progress } = request;
  const speed = request.tokens_per_second && `${format.speed(request.tokens_per_second)} tokens/s`;
  if (state === "prefill") {
    const bar = element("progress", { max: progress.total, value: progress.processed, ariaLabel: "Prefill" });
    const timeLeft = request.seconds_left && `about ${format.duration(request.seconds_left)} left`;
    const lines = [format.processedTokens(progress), format.joined(speed, timeLeft)];
    const details = lines.map((line) => element("small", {}, line));
    return card(state, id, format.percent(progress.processed, progress.total), bar, ...details);
  }
  const output = state === "decode" && `${format.count(request.output_tokens)} out`;
  const details = format.joined(`${format.counted(request.prompt_tokens, "token")} in`, output, speed);
  return card(state, id, format.duration(request.seconds), element("small", {}, details));
}

function totalRows(totals) {
  const rate = (part, whole) => (whole ? format.percent(part, whole) : "–");
  const rows = [
    row("Prefix cache hits", rate(totals.cached_tokens, totals.prompt_tokens)),
    row("Draft tokens accepted", rate(totals.accepted_draft_tokens, totals.draft_tokens)),
  ];
  if (totals.expert_queries) {
    rows.push(row("Expert cache hits", rate(totals.expert_hits, totals.expert_queries)));
    rows.push(row("Experts read from disk", format.size(totals.expert_read_bytes)));
  }
  rows.push(row("Prompt tokens", format.count(totals.prompt_tokens)));
  rows.push(row("Output tokens", format.count(totals.output_tokens)));
  if (totals.preemptions) rows.push(row("Preemptions", format.count(totals.preemptions)));
  return rows;
}

function workerCard(worker) {
  const { load } = worker;
  const details = format.joined(
    worker.node,
    worker.ranks > 1 && `${worker.ranks} ranks`,
    load.waiting && `${format.count(load.waiting)} waiting`,
    load.blocks && `KV cache ${format.percent(load.used_blocks, load.blocks)} in use`,
  );
  const stages = (worker.stages ?? []).map(({ layers, host }, index) =>
    element("small", {}, `Stage ${index}: layers ${layers[0]} to ${layers[1]}, on ${host}`),
  );
  const name = worker.role === "all" ? "Prefill and decode" : worker.name;
  return card(worker.state, name, `${format.count(load.running)} running`, element("small", {}, details), ...stages);
}
