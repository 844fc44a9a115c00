// Formats numbers for people.

export const count = (number) => Math.round(number).toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (part, whole) => `${Math.floor((100 * part) / whole)}%`;

/** Joins the parts that are not empty. */
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function speed(tokensPerSecond) {
  return tokensPerSecond >= 100 ? count(tokensPerSecond) : tokensPerSecond.toFixed(tokensPerSecond >= 1 ? 1 : 2);
}

export function size(bytes) {
  for (const [unit, scale] of [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]]) {
    if (bytes >= scale) return `${(bytes / scale).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor(whole / 3600) % 24} h`;
}

/** Describes a `prompt_progress`. */
export function processedTokens({ total, cache, processed }) {
  return joined(`${count(processed)} of ${counted(total, "token")}`, cache && `${count(cache)} cached`);
}
