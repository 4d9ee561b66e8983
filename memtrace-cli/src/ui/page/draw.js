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

/** Unix seconds as local time, in a form that `--since` takes: `2026-01-31 14:05:00 +01:00`. */
export function formatTime(seconds) {
  const ahead = -60 * new Date(seconds * 1000).getTimezoneOffset();
  const iso = (time) => new Date(time * 1000).toISOString();
  const clock = iso(seconds + ahead).slice(0, 19).replace("T", " ");
  return `${clock} ${ahead < 0 ? "-" : "+"}${iso(Math.abs(ahead)).slice(11, 16)}`;
}

export const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
