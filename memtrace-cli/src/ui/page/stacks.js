// The flamegraph's tab: its search, the frame that is chosen with its callers, and the functions that allocate most.

import { change, view } from "./address.js";
import { calls, element, fill, notes, part, withCode } from "./dom.js";
import { format, percent } from "./draw.js";
import { Flame } from "./flame.js";
import { keyOf } from "./overview.js";

const MAX_ORIGINS = 8;
const NOTHING = {
  total: 0, top: [], origins: [], short_labels: [], frames: [], sources: [], notes: { important: [], minor: [] },
  tree: { labels: [], label: [], value: [], size: [] },
};

let stacks = NOTHING;
let suspects = [];

const figure = (value) => `${format(value, stacks.unit)} (${percent(value, stacks.total)})`;
const escaped = (name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

const flame = new Flame(part("flame"), part("spacer"), {
  onZoom: (zoom) => change({ zoom, suspect: null }),
  onChoose: showFrame,
  onHover: (frame) => fill(part("hover"), frame && `${figure(frame.value)} ${frame.short} ${frame.source ?? ""}`),
});

/** `answer` is null while the stacks of the overview's moment have not been asked for. */
export function showStacks(answer, overview) {
  const now = view();
  part("metric").value = now.get("metric") ?? "inuse_space";
  if (part("search").value !== (now.get("search") ?? "")) part("search").value = now.get("search") ?? "";
  stacks = answer && !answer.error ? answer : NOTHING;
  suspects = overview.verdict.entries?.filter((entry) => entry.stack) ?? [];
  fill(part("headline"), withCode(answer?.error ?? answer?.headline ?? "Loading…"));
  fill(part("notes"), notes(stacks.notes));

  const names = stacks.tree.labels.map(([name]) => name);
  const matched = flame.show(stacks, now.getAll("zoom"), matching(names, now.get("search")));
  fill(part("matched"), now.get("search") && `${figure(matched)} matched`);
  const row = ({ name, flat }) => {
    const onclick = () => change({ zoom: flame.heaviestPathTo(name), suspect: null });
    const short = stacks.short_labels[names.indexOf(name)] ?? name;
    return element("button.row", { title: name, onclick }, element("span", {}, short), element("span", {}, figure(flat)));
  };
  fill(part("origins"), stacks.origins.slice(0, MAX_ORIGINS).map(row));
  fill(part("top"), stacks.top.map(row));
}

/** Which names match. The search is plain text if any name holds it, and otherwise a regular expression. */
function matching(names, search) {
  const tried = (pattern) => {
    const expression = new RegExp(pattern, "i");
    return names.map((name) => expression.test(name));
  };
  if (!search) return [];
  const plain = tried(escaped(search));
  try {
    return plain.includes(true) ? plain : tried(search);
  } catch {
    return plain;
  }
}

/** `path` leads from a process to the chosen frame. */
function showFrame(path, isZoomed) {
  const frame = path.at(-1);
  const suspect = suspects.find(({ stack }) => keyOf(stack) === view().get("suspect"));
  if (suspect && (isZoomed || !frame)) {
    // A frame of the graph merges all the lines of its function, and a suspect's own stack has the exact ones.
    const { title, figures, sentences, stack } = suspect;
    const words = [figures, ...sentences].map((sentence) => element("p", {}, sentence));
    return fill(part("frame"), element("h2", {}, title), words, calls(stack.calls));
  }
  if (!frame) return fill(part("frame"), element("p.faint", {}, "Choose a frame to see its whole name, its line and its callers."));
  const focus = () => change({ focus: `^${escaped(frame.name)}$` });
  fill(
    part("frame"),
    element("h2", { ariaLive: "polite" }, frame.short),
    element("p", {}, figure(frame.value), " ", path.length > 1 && element("button.link", { onclick: focus }, "Show only stacks with this function")),
    frame.short !== frame.name && element("p.whole", { tabIndex: 0 }, frame.name),
    calls(path.toReversed().map(({ name, short, source }) => ({ name: short, title: name, source }))),
  );
}

part("metric").onchange = ({ target }) => change({ metric: target.value, suspect: null });
part("search").oninput = ({ target }) => change({ search: target.value }, { replace: true });
part("reset").onclick = () => change({ zoom: null, suspect: null });
