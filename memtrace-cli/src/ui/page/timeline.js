// Memory over time. Dragging over it chooses a window.

import { color, format, formatTime, prepare } from "./draw.js";

const SERIES = ["resident", "heap", "mapped"];
const [LEFT, TOP, BOTTOM] = [70, 8, 20];

/** The sum over all traces, at each moment at which any of them changes. */
function total(timelines) {
  const steps = new Map();
  const add = (time, from, to) => {
    const step = steps.get(time) ?? SERIES.map(() => 0);
    steps.set(time, step.map((sum, index) => sum + to[index] - from[index]));
  };
  const last = Math.max(...timelines.map(({ points }) => points.at(-1)?.end ?? 0));
  for (const { trace, points } of timelines.filter(({ points }) => points.length)) {
    let levels = [trace.resident_at_attach, 0, 0];
    add(points[0].start, [0, 0, 0], levels);
    for (const point of points) {
      add(point.end, levels, (levels = SERIES.map((name) => point.levels[`${name}_bytes`])));
    }
    // A live trace may be a tick behind the others.
    if (trace.end && points.at(-1).end < last) add(points.at(-1).end + 0.001, levels, [0, 0, 0]);
  }
  let levels = [0, 0, 0];
  return [...steps]
    .sort(([a], [b]) => a - b)
    .map(([time, step]) => ({ time, levels: (levels = levels.map((level, index) => level + step[index])) }));
}

export class Timeline {
  #points = [];
  #window = null;

  /** `onChoose` gets the window in Unix seconds, or null for all. */
  constructor(canvas, onChoose) {
    this.canvas = canvas;
    canvas.onpointerdown = (down) => {
      if (!this.#points.length) return;
      canvas.setPointerCapture(down.pointerId);
      const chosen = (event) => {
        const [since, until] = [down, event].map(({ offsetX }) => this.#timeAt(offsetX)).sort((a, b) => a - b);
        return Math.abs(event.offsetX - down.offsetX) < 3 ? null : [Math.floor(since), Math.ceil(until)];
      };
      canvas.onpointermove = (event) => this.choose(chosen(event));
      canvas.onpointerup = (event) => {
        canvas.onpointermove = canvas.onpointerup = null;
        onChoose(chosen(event));
      };
    };
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  show(timelines) {
    this.#points = total(timelines);
    this.draw();
  }

  choose(window) {
    this.#window = window;
    this.draw();
  }

  #timeAt(x) {
    const [start, end] = [this.#points[0].time, this.#points.at(-1).time];
    return start + (end - start) * Math.min(1, Math.max(0, (x - LEFT) / (this.canvas.clientWidth - LEFT)));
  }

  draw() {
    const { pen, width, height } = prepare(this.canvas);
    if (!this.#points.length) return;
    const [start, end] = [this.#points[0].time, this.#points.at(-1).time];
    const highest = this.#points.reduce((most, { levels }) => Math.max(most, ...levels), 1);
    const x = (time) => LEFT + ((width - LEFT) * (time - start)) / (end - start);
    const y = (level) => height - BOTTOM - ((height - BOTTOM - TOP) * level) / highest;

    for (const share of [0, 0.5, 1]) {
      pen.fillStyle = color(this.canvas, "rule");
      pen.fillRect(LEFT, y(share * highest), width, 1);
      pen.fillStyle = color(this.canvas, "faint");
      pen.textAlign = "right";
      pen.fillText(format(share * highest), LEFT - 6, y(share * highest));
      const time = start + share * (end - start);
      pen.textAlign = ["left", "center", "right"][share * 2];
      pen.fillText(formatTime(time), x(time), height - 8);
    }
    if (this.#window) {
      const [since, until] = this.#window.map((time) => x(Math.min(end, Math.max(start, time))));
      pen.fillStyle = color(this.canvas, "chosen");
      pen.fillRect(since, 0, until - since, height - BOTTOM);
    }
    pen.lineWidth = 2;
    SERIES.forEach((name, index) => {
      pen.strokeStyle = color(this.canvas, name);
      pen.beginPath();
      for (const { time, levels } of this.#points) pen.lineTo(x(time), y(levels[index]));
      pen.stroke();
    });
  }
}
