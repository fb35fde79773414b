// Names, numbers and times as people read them. Times are Unix seconds, and are shown in the user's zone.

export const LANES = ["interactive", "standard", "batch"];

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));

export const count = orDash(new Intl.NumberFormat("en", { maximumFractionDigits: 1 }).format);
export const plural = (number, noun, nouns = `${noun}s`) => `${count(number)} ${number === 1 ? noun : nouns}`;
export const percent = orDash((part) => `${Math.round(100 * part)}%`);

export const duration = orDash((seconds) => {
  if (seconds >= 172800) return `${count(seconds / 86400)} days`;
  if (seconds >= 7200) return `${count(seconds / 3600)} h`;
  if (seconds >= 120) return `${Math.round(seconds / 60)} min`;
  if (seconds >= 1) return `${count(seconds < 10 ? seconds : Math.round(seconds))} s`;
  return `${Math.round(Math.max(0, seconds) * 1000)} ms`;
});

export const bytes = orDash((size) => {
  const power = Math.min(3, Math.floor(Math.log2(size || 1) / 10));
  return power ? `${count(size / 1024 ** power)} ${["KiB", "MiB", "GiB"][power - 1]}` : plural(size, "byte");
});

function timeFormat(options) {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return orDash((seconds) => format.format(1000 * seconds));
}

export const date = timeFormat({ dateStyle: "medium" });
export const dateTime = timeFormat({ dateStyle: "medium", timeStyle: "short" });
export const clock = timeFormat({ timeStyle: "medium" });

// The first ten characters after an id's kind, as in job_ or batch_.
export const shortId = (id) => id.replace(/^[a-z]+[_-]/, "").slice(0, 10);
