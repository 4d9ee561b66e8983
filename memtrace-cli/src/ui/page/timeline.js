// Memory over time, stacked by part. Pointing at it reads the values, and dragging over it chooses a window.

import { element, fill } from "./dom.js";
import { color, format, formatTime, prepare } from "./draw.js";

const [LEFT, TOP, BOTTOM] = [70, 16, 20];
/** A limit that is over this many times the memory is drawn at the top, and not to scale. */
const MAX_LIMIT_RATIO = 5;
const NAMES = {
  cgroup: "other cgroups", process: "not yet measured by part", malloc: "malloc", malloc_free: "malloc: free, but resident",
  java_heap: "Java heap", go_heap: "Go heap", python_arenas: "Python's arenas", thread_stacks: "thread stacks",
  mapped: "mappings", files: "files", shared_memory: "shared memory and tmpfs", page_cache: "page cache",
};
const NOTHING = { moments: [], bands: [], heap: [] };

export class Timeline {
  #canvas;
  #legend;
  #history = NOTHING;
  #zone = null;
  /** The moment that is pointed at, and the window that is being dragged. */
  #pointed = null;
  #dragged = null;

  /** `onChoose` gets the window in Unix seconds, or null for all. */
  constructor(canvas, legend, onChoose) {
    [this.#canvas, this.#legend] = [canvas, legend];
    let down = null;
    const chosen = (event) => {
      const [since, until] = [down, event.offsetX].map((x) => this.#timeAt(x)).sort((a, b) => a - b);
      return Math.abs(event.offsetX - down) < 3 || !(since < until) ? null : [since, until];
    };
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      down = event.offsetX;
    };
    canvas.onpointermove = (event) => {
      this.#dragged = down === null ? null : chosen(event);
      this.#point(this.#timeAt(event.offsetX));
    };
    canvas.onpointerup = (event) => {
      if (down === null) return;
      const window = chosen(event);
      down = this.#dragged = null;
      onChoose(window && [Math.floor(window[0] / 1000), Math.ceil(window[1] / 1000)]);
    };
    canvas.onpointerleave = canvas.onblur = () => this.#point(null);
    canvas.onkeydown = ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (step) this.#point(this.#history.moments[this.#index() + step] ?? this.#pointed);
    };
    new ResizeObserver(() => this.#draw()).observe(canvas);
  }

  show(history, zone) {
    [this.#history, this.#zone] = [history.error ? NOTHING : history, zone];
    this.#point(this.#pointed);
  }

  /** The index of the moment that the legend shows: the one pointed at, or else the last. */
  #index() {
    return Math.max(0, this.#history.moments.findLastIndex((moment) => moment <= (this.#pointed ?? Infinity)));
  }

  #timeAt(x) {
    const [start, end] = [this.#history.moments[0], this.#history.moments.at(-1)];
    return start + (end - start) * Math.min(1, Math.max(0, (x - LEFT) / (this.#canvas.clientWidth - LEFT)));
  }

  #point(moment) {
    this.#pointed = moment;
    const [{ moments, bands, heap, limit_bytes: limit }, index] = [this.#history, this.#index()];
    const key = (kind, name, bytes) => {
      const mark = element(["text", "alarm"].includes(kind) ? "i.line" : "i", {});
      mark.style.background = `var(--${kind})`;
      return element("span", {}, mark, `${name} ${format(bytes)}`);
    };
    const total = bands.reduce((sum, [, band]) => sum + band[index], 0);
    fill(
      this.#legend,
      moments.length > 0 && [
        element("strong", {}, formatTime(moments[index], this.#zone), total > 0 && ` · ${format(total)}`),
        bands.map(([kind, band]) => key(kind, NAMES[kind] ?? kind, band[index])),
        key("text", "traced heap", heap[index]),
        limit && key("alarm", "limit", limit),
        element("span.faint", {}, "Drag to choose a window."),
      ],
    );
    this.#draw();
  }

  #draw() {
    const { pen, width, height } = prepare(this.#canvas);
    const { moments, bands, heap, limit_bytes: limit } = this.#history;
    if (!moments.length) return;
    const paint = (name) => (pen.fillStyle = pen.strokeStyle = color(this.#canvas, name));
    let sum = moments.map(() => 0);
    const tops = bands.map(([kind, band]) => [kind, (sum = sum.map((below, index) => below + band[index]))]);
    const most = Math.max(1, ...sum, ...heap);
    const isToScale = limit && limit <= MAX_LIMIT_RATIO * most;
    const highest = isToScale ? Math.max(limit, most) : most;
    const [start, end] = [moments[0], moments.at(-1)];
    const x = (time) => LEFT + (width - LEFT) * Math.min(1, Math.max(0, (time - start) / (end - start || 1)));
    const y = (level) => height - BOTTOM - ((height - BOTTOM - TOP) * level) / highest;
    const trace = (levels) => {
      pen.beginPath();
      levels.forEach((level, index) => pen.lineTo(x(moments[index]), y(level)));
      pen.lineTo(width, y(levels.at(-1)));
    };

    for (const share of [0, 0.5, 1]) {
      paint("rule");
      pen.fillRect(LEFT, y(share * highest), width, 1);
      paint("faint");
      pen.textAlign = "right";
      pen.fillText(format(share * highest), LEFT - 6, y(share * highest));
      pen.textAlign = ["left", "center", "right"][share * 2];
      pen.fillText(formatTime(start + share * (end - start), this.#zone), LEFT + share * (width - LEFT), height - 8);
    }
    for (const [kind, levels] of tops.toReversed()) {
      paint(kind);
      trace(levels);
      pen.lineTo(width, y(0));
      pen.lineTo(LEFT, y(0));
      pen.fill();
    }
    paint("text");
    trace(heap);
    pen.stroke();
    const window = this.#dragged ?? this.#history.window;
    paint("chosen");
    if (window) pen.fillRect(x(window[0]), 0, x(window[1]) - x(window[0]), height - BOTTOM);
    paint("faint");
    if (this.#pointed) pen.fillRect(x(moments[this.#index()]), 0, 1, height - BOTTOM);
    if (limit) {
      const level = isToScale ? y(limit) : TOP - 2;
      paint("alarm");
      for (let dash = LEFT; dash < width; dash += 10) pen.fillRect(dash, level - 1, 6, 2);
      pen.textAlign = "left";
      pen.fillText(`limit ${format(limit)}${isToScale ? "" : " (far above, not to scale)"}`, LEFT + 4, level - 8);
    }
  }
}
