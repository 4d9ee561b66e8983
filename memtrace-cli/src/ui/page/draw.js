// What the timeline, the flamegraph and the lists share.

/** Fits a canvas to its box and the screen's pixels, and clears it. */
export function prepare(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return { pen, width, height };
}

/** A colour of the style sheet, as the present theme has it. */
export function color(canvas, name) {
  canvas.style.color = `var(--${name})`;
  return getComputedStyle(canvas).color;
}

export function format(value, unit = "bytes") {
  if (unit === "nanoseconds") return `${(value / 1e9).toFixed(2)} s`;
  if (unit !== "bytes") return value.toLocaleString();
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const formatChange = (bytes) => (bytes < 0 ? "-" : "+") + format(Math.abs(bytes));

/** A moment in the zone in which memtrace writes all its times, and in the same form: `2026-01-31 14:05:00 CET`. */
export function formatTime(milliseconds, [zone, secondsAhead]) {
  const clock = new Date(milliseconds + 1000 * secondsAhead);
  return isNaN(clock) ? "" : `${clock.toISOString().slice(0, 19).replace("T", " ")} ${zone}`;
}

export const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
