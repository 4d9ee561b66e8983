// The flamegraph. It draws only the rows in view and the frames wider than a pixel, so its cost follows the size of
// the screen, not of the tree.

import { color, prepare } from "./draw.js";

const ROW = 18;
const HUES = { native: 210, java: 120, python: 275, jit: 55, kernel: 30 };

export class Flame {
  #canvas;
  #spacer;
  #scroller;
  #listeners;
  /** Each node of the tree is followed by its descendants; `size` says how many nodes that makes. */
  #stacks = { tree: { labels: [], label: [], value: [], size: [] } };
  /** The names from a root to the frame that fills the width, and those to the frame that the keys have reached. */
  #zoom = [];
  #cursor = [];
  #hasScrolled = false;
  #matches = [];
  #boxes = [];

  /**
   * `onZoom` gets the names down to a frame. `onChoose` gets the frames down to the cursor, and whether that is where
   * the zoom is. `onHover` gets the frame under the pointer, or null.
   */
  constructor(canvas, spacer, listeners) {
    [this.#canvas, this.#spacer, this.#scroller, this.#listeners] = [canvas, spacer, canvas.parentElement, listeners];
    const at = ({ offsetX: x, offsetY: y }) =>
      this.#boxes.find((box) => x >= box.x && x < box.x + box.width && y >= box.y && y < box.y + ROW);
    canvas.onclick = (event) => listeners.onZoom(at(event) ? this.#namesTo(at(event).node) : []);
    canvas.onmousemove = (event) => listeners.onHover(at(event) && this.#frame(at(event).node));
    canvas.onmouseleave = () => listeners.onHover(null);
    canvas.onkeydown = (event) => this.#press(event);
    this.#scroller.onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(this.#scroller);
  }

  /** `matches` says for each label whether the search has found it. Returns the value of the stacks that have one. */
  show(stacks, zoom, matches) {
    if (JSON.stringify(zoom) !== JSON.stringify(this.#zoom)) [this.#zoom, this.#cursor, this.#hasScrolled] = [zoom, zoom, false];
    [this.#stacks, this.#matches] = [stacks, matches];
    this.#choose();
    const { label, value, size } = stacks.tree;
    let matched = 0;
    for (let node = 0; matches.length && node < label.length; node += matches[label[node]] ? size[node] : 1) {
      if (matches[label[node]]) matched += value[node];
    }
    return matched;
  }

  /** The names down to the widest frame of a function. */
  heaviestPathTo(name) {
    const { label, value } = this.#stacks.tree;
    const nodes = [...label.keys()].filter((node) => this.#name(node) === name);
    return this.#namesTo(nodes.reduce((widest, node) => (value[node] > value[widest] ? node : widest)));
  }

  #name(node) {
    return this.#stacks.tree.labels[this.#stacks.tree.label[node]][0];
  }

  #frame(node) {
    const { tree, short_labels, frames, sources } = this.#stacks;
    const name = this.#name(node);
    return { name, short: short_labels[tree.label[node]] ?? name, value: tree.value[node], source: sources[frames[node]] };
  }

  /** Of no node, the roots. */
  #children(node) {
    const { size } = this.#stacks.tree;
    const [first, end] = node === undefined ? [0, size.length] : [node + 1, node + size[node]];
    const children = [];
    for (let child = first; child < end; child += size[child]) children.push(child);
    return children;
  }

  #namesTo(node) {
    const path = [];
    while (path.at(-1) !== node) path.push(this.#children(path.at(-1)).findLast((child) => child <= node));
    return path.map((each) => this.#name(each));
  }

  /** The nodes along a path of names, as far as the tree has them. */
  #nodes(names) {
    const path = [];
    for (const name of names) {
      const node = this.#children(path.at(-1)).find((child) => this.#name(child) === name);
      if (node === undefined) break;
      path.push(node);
    }
    return path;
  }

  #press(event) {
    const path = this.#nodes(this.#cursor);
    const { value } = this.#stacks.tree;
    // Beside a frame that is zoomed in on, there is nothing on the screen.
    const siblings = path.length > this.#zoom.length ? this.#children(path.at(-2)) : [];
    const beside = (step) => siblings[siblings.indexOf(path.at(-1)) + step];
    const moves = {
      ArrowDown: () => this.#nodes(this.#zoom)[path.length] ?? this.#children(path.at(-1)).sort((a, b) => value[b] - value[a])[0],
      ArrowUp: () => path.at(-2),
      ArrowLeft: () => beside(-1),
      ArrowRight: () => beside(1),
    };
    if (event.key === "Enter") this.#listeners.onZoom(this.#cursor);
    else if (event.key === "Escape") this.#listeners.onZoom([]);
    else if (event.key in moves && !event.altKey) {
      const node = moves[event.key]();
      if (node !== undefined) [this.#cursor, this.#hasScrolled] = [this.#namesTo(node), false];
      this.#choose();
    } else return;
    event.preventDefault();
  }

  /** Reports the frame at the cursor, and scrolls to it once after each move. */
  #choose() {
    const path = this.#nodes(this.#cursor);
    this.#listeners.onChoose(path.map((node) => this.#frame(node)), this.#cursor.length === this.#zoom.length);
    this.#draw();
    const { scrollTop, clientHeight } = this.#scroller;
    // The tree on show may be an older one that lacks the frame. Then the scrolling waits for the next.
    if (this.#hasScrolled || !clientHeight || path.length < this.#cursor.length) return;
    const bottom = (path.length + 1) * ROW;
    this.#scroller.scrollTop = Math.max(bottom - clientHeight, Math.min(scrollTop, bottom - 3 * ROW));
    this.#hasScrolled = true;
  }

  #draw() {
    const { pen, width, height } = prepare(this.#canvas);
    const { labels, label, value } = this.#stacks.tree;
    const [path, cursor] = [this.#nodes(this.#zoom), this.#nodes(this.#cursor)];
    const tops = path.length ? path.slice(-1) : this.#children();
    const scale = width / tops.reduce((sum, node) => sum + value[node], 0);
    let rows = 0;
    this.#boxes = [];

    const box = (node, x, depth, width) => {
      const y = depth * ROW - this.#scroller.scrollTop;
      rows = Math.max(rows, depth + 1);
      if (y < -ROW || y > height) return;
      this.#boxes.push({ node, x, y, width });
      const [name, kind] = labels[label[node]];
      // The shade follows from the name, so that it stays the same from one moment to the next.
      const shade = `hsl(${HUES[kind]} ${depth ? 62 : 0}% ${68 + ((name.length * 7) % 13)}%)`;
      pen.fillStyle = this.#matches[label[node]] ? "#ee82ee" : shade;
      pen.fillRect(x, y, width > 2 ? width - 1 : width, ROW - 1);
      const { short, source } = this.#frame(node);
      pen.fillStyle = "#10151c";
      if (width > 28) pen.fillText(fitted(pen, short, source, width - 8), x + 4, y + ROW / 2);
    };
    const descend = (nodes, x, depth) => {
      for (const node of nodes) {
        if (value[node] * scale >= 1 || cursor[depth] === node) {
          box(node, x, depth, Math.max(1, value[node] * scale));
          descend(this.#children(node), x, depth + 1);
        }
        x += value[node] * scale;
      }
    };
    const above = path.slice(0, -1);
    above.forEach((node, depth) => box(node, 0, depth, width));
    descend(tops, 0, above.length);
    const chosen = this.#boxes.find(({ node }) => node === cursor.at(-1));
    Object.assign(pen, { strokeStyle: color(this.#canvas, "text"), lineWidth: 2 });
    if (chosen) pen.strokeRect(chosen.x + 1, chosen.y + 1, chosen.width - 2, ROW - 3);
    this.#spacer.style.height = `${Math.max(0, (rows + 1) * ROW - height)}px`;
  }
}

/** As much of a frame's name and line as fits. A name says most at its end, so it loses its start. */
function fitted(pen, name, source, room) {
  const fits = (text) => pen.measureText(text).width <= room;
  const withLine = source && `${name}  ${source.split("/").at(-1)}`;
  if (withLine && fits(withLine)) return withLine;
  if (fits(name)) return name;
  let kept = Math.min(name.length, Math.floor(room / 5));
  while (kept > 1 && !fits(`…${name.slice(-kept)}`)) kept = Math.floor(kept * 0.9);
  return `…${name.slice(-kept)}`;
}
