// Lets a call graph be zoomed and moved in a browser. A viewer that runs no scripts shows it at full size.

const READABLE_SCALE = 0.8;
const [svg, graph] = [document.documentElement, document.getElementById("graph")];
const box = graph.getBBox();
const captionHeight = graph.transform.baseVal[0].matrix.f;
let [x, y, scale] = [0, 0, 1];

const place = () => graph.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);

function move(right, down) {
  [x, y] = [x + right, y + down];
  place();
}

/** The point at `atX` and `atY` on the screen stays where it is. */
function zoom(factor, atX = innerWidth / 2, atY = innerHeight / 2) {
  [x, y, scale] = [atX + (x - atX) * factor, atY + (y - atY) * factor, scale * factor];
  place();
}

function fit() {
  scale = Math.min(1.2, (innerWidth - 20) / box.width, (innerHeight - captionHeight - 10) / box.height);
  [x, y] = [(innerWidth - box.width * scale) / 2 - box.x * scale, captionHeight - box.y * scale];
  place();
}

/** A graph that is too large to be read whole opens on its first box, which is the function that matters most. */
function start() {
  fit();
  if (scale >= READABLE_SCALE) return;
  const first = graph.querySelector("rect").getBBox();
  scale = READABLE_SCALE;
  x = innerWidth / 2 - (first.x + first.width / 2) * scale;
  y = Math.min(captionHeight, 0.8 * innerHeight - (first.y + first.height) * scale);
  place();
}

const KEYS = {
  "+": () => zoom(1.25),
  "=": () => zoom(1.25),
  "-": () => zoom(0.8),
  0: fit,
  ArrowLeft: () => move(80, 0),
  ArrowRight: () => move(-80, 0),
  ArrowUp: () => move(0, 80),
  ArrowDown: () => move(0, -80),
};
addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || KEYS[event.key]?.());
addEventListener("pointermove", (event) => event.buttons === 1 && move(event.movementX, event.movementY));
addEventListener("dblclick", (event) => zoom(2, event.clientX, event.clientY));
const onWheel = (event) => {
  event.preventDefault();
  zoom(2 ** (-event.deltaY / 400), event.clientX, event.clientY);
};
addEventListener("wheel", onWheel, { passive: false });

svg.removeAttribute("viewBox");
svg.setAttribute("width", "100%");
svg.setAttribute("height", "100%");
svg.style.cssText = "cursor: grab; user-select: none";
document.getElementById("help").textContent =
  "Scroll, or press + and -, to zoom. Drag, or use the arrow keys, to move. Press 0 to see all. Point at a box for its whole name.";
start();
