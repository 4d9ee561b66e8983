// The flamegraph. It draws only the rows in view and the frames wider than a pixel, so its cost
// follows the size of the screen, not of the tree.

import { prepare } from "./draw.js";

const ROW = 18;
const HUES = { native: 210, java: 120, python: 275, jit: 55, kernel: 30 };

export class Flame {
  /** Each node is followed by its descendants; `size` says how many nodes that makes. */
  #tree = { labels: [], label: [], value: [], size: [] };
  /** The nodes from a root to the one that fills the width. */
  #path = [];
  #matches = [];
  #boxes = [];

  /** `onZoom` gets the names down to a frame, and `onHover` a frame's name and value. */
  constructor(canvas, spacer, onZoom, onHover) {
    Object.assign(this, { canvas, spacer, scroller: canvas.parentElement });
    const at = ({ offsetX: x, offsetY: y }) =>
      this.#boxes.find((box) => x >= box.x && x < box.x + box.width && y >= box.y && y < box.y + ROW);
    canvas.onclick = (event) => onZoom(at(event) ? this.#pathTo(at(event).node).map((node) => this.#name(node)) : []);
    canvas.onmousemove = (event) => {
      const node = at(event)?.node;
      onHover(node === undefined ? null : { name: this.#name(node), value: this.#tree.value[node] });
    };
    this.scroller.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(this.scroller);
  }

  load(tree) {
    [this.#tree, this.#path] = [tree, []];
  }

  /** Returns the value of the stacks that have a frame whose name matches. */
  show(zoom, pattern) {
    const { labels, label, value, size } = this.#tree;
    this.#path = [];
    for (const name of zoom) {
      const node = this.#children(this.#path.at(-1)).find((child) => this.#name(child) === name);
      if (node === undefined) break;
      this.#path.push(node);
    }
    this.#matches = labels.map(([name]) => pattern?.test(name));
    let matched = 0;
    for (let node = 0; pattern && node < label.length; node += this.#matches[label[node]] ? size[node] : 1) {
      if (this.#matches[label[node]]) matched += value[node];
    }
    this.draw();
    return matched;
  }

  #name(node) {
    return this.#tree.labels[this.#tree.label[node]][0];
  }

  /** Of no node, the roots. */
  #children(node) {
    const { size } = this.#tree;
    const [first, end] = node === undefined ? [0, size.length] : [node + 1, node + size[node]];
    const children = [];
    for (let child = first; child < end; child += size[child]) children.push(child);
    return children;
  }

  #pathTo(node) {
    const path = [];
    while (path.at(-1) !== node) path.push(this.#children(path.at(-1)).findLast((child) => child <= node));
    return path;
  }

  draw() {
    const { pen, width, height } = prepare(this.canvas);
    const { labels, label, value } = this.#tree;
    const tops = this.#path.length ? this.#path.slice(-1) : this.#children();
    const scale = width / tops.reduce((sum, node) => sum + value[node], 0);
    let rows = 0;
    this.#boxes = [];

    const box = (node, x, depth, width) => {
      const y = depth * ROW - this.scroller.scrollTop;
      rows = Math.max(rows, depth + 1);
      if (y < -ROW || y > height) return;
      this.#boxes.push({ node, x, y, width });
      const [name, kind] = labels[label[node]];
      const lightness = 68 + ((label[node] * 7) % 13);
      pen.fillStyle = this.#matches[label[node]] ? "#ee82ee" : `hsl(${HUES[kind]} ${depth ? 62 : 0}% ${lightness}%)`;
      pen.fillRect(x, y, width > 2 ? width - 1 : width, ROW - 1);
      const room = Math.floor((width - 8) / 7);
      pen.fillStyle = "#10151c";
      if (room > 2) pen.fillText(name.length > room ? `${name.slice(0, room - 1)}…` : name, x + 4, y + ROW / 2, width - 8);
    };
    const descend = (nodes, x, depth) => {
      for (const node of nodes) {
        if (value[node] * scale >= 1) {
          box(node, x, depth, value[node] * scale);
          descend(this.#children(node), x, depth + 1);
        }
        x += value[node] * scale;
      }
    };
    const above = this.#path.slice(0, -1);
    above.forEach((node, depth) => box(node, 0, depth, width));
    descend(tops, 0, above.length);
    this.spacer.style.height = `${Math.max(0, rows * ROW - height)}px`;
  }
}
