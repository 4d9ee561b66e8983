// Joins the parts. The view lives in the address, after the #, and every change goes through there.
// Names come from the traced program, and only ever become text nodes.

import { format, percent } from "./draw.js";
import { Flame } from "./flame.js";
import { Timeline } from "./timeline.js";

const part = (id) => document.getElementById(id);
const view = () => new URLSearchParams(location.hash.slice(1));
const NO_WINDOW = { since: null, until: null };
let profile = { total: 0 };

function change(changes, { replace = false } = {}) {
  const next = view();
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value || []].flat()) next.append(name, each);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
  update();
}

const timeline = new Timeline(part("timeline"), (window) =>
  change(window ? { since: `@${window[0]}`, until: `@${window[1]}` } : NO_WINDOW),
);
const flame = new Flame(part("flame"), part("spacer"), (zoom) => change({ zoom }), (frame) => {
  part("hover").textContent =
    frame && `${format(frame.value, profile.unit)} (${percent(frame.value, profile.total)}) ${frame.name}`;
});

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function row(name, figure, detail, onclick) {
  const button = element("button", element("span", name), element("span", figure), element("small", detail));
  return Object.assign(button, { className: "row", title: name, onclick });
}

const searchFor = (name) => () => change({ search: `^${name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}$` });

/** Each question, the parts of the view that it depends on, and what to do with its answer or its failure. */
const QUESTIONS = {
  status: {
    needs: ["trace"],
    show(summaries) {
      const chosen = view().get("trace") ?? "";
      const choice = (id, ...texts) => {
        const button = row(...texts, () => change({ trace: id, zoom: null, ...NO_WINDOW }));
        return Object.assign(button, { ariaPressed: id === chosen });
      };
      const traces = summaries.reverse().map(({ trace, totals }) => {
        const pod = trace.pod ? `${trace.pod.namespace}/${trace.pod.name} · ` : "";
        const state = trace.end?.reason.replace("_", " ") ?? "live";
        return choice(`${trace.id}`, `${trace.name} (pid ${trace.pid})`, format(totals.levels.heap_bytes), pod + state);
      });
      part("processes").replaceChildren(choice("", "All that are current", "", ""), ...traces);
    },
    fail: (message) => part("processes").replaceChildren(message),
  },
  timelines: { needs: ["trace"], show: (timelines) => timeline.show(timelines), fail: () => timeline.show([]) },
  profile: {
    needs: ["trace", "metric", "since", "until"],
    show(answer) {
      profile = answer;
      part("metric").value = profile.metric;
      part("title").textContent = profile.title;
      part("headline").textContent = profile.headline;
      part("notices").replaceChildren(...profile.notices.map((notice) => element("li", notice)));
      const figure = (flat) => `${format(flat, profile.unit)} · ${percent(flat, profile.total)}`;
      part("top").replaceChildren(...profile.top.map(({ name, flat }) => row(name, figure(flat), "", searchFor(name))));
      flame.load(profile.tree);
      drawFlame();
    },
    fail(headline) {
      const tree = { labels: [], label: [], value: [], size: [] };
      this.show({ title: "Nothing to show", headline, metric: part("metric").value, total: 0, notices: [], top: [], tree });
    },
  },
  leaks: {
    needs: ["trace", "metric"],
    show({ suspects, has_verdict, notices }) {
      const rows = suspects.slice(0, 50).map(({ function: name, bytes, evidence }) =>
        row(name, format(bytes), evidence, searchFor(name)),
      );
      part("suspects").replaceChildren(...(rows.length ? rows : [has_verdict ? "No leak found." : notices[0]]));
    },
    fail: (message) => part("suspects").replaceChildren(message),
  },
};

async function ask(name, question) {
  const parameters = `${new URLSearchParams([...view()].filter(([key]) => question.needs.includes(key)))}`;
  if (question.asked?.parameters === parameters) return question.asked.done;
  const asked = (question.asked = { parameters });
  const fetched = async () => {
    const response = await fetch(`${name}?${parameters}`);
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  };
  // An answer to a view that has since been left is dropped.
  return (asked.done = fetched().then(
    (answer) => question.asked === asked && question.show(answer),
    (error) => question.asked === asked && question.fail(error.message),
  ));
}

function drawFlame() {
  const search = view().get("search");
  let pattern = null;
  try {
    pattern = search && new RegExp(search, "i");
  } catch {
    // It is still being typed.
  }
  const matched = flame.show(view().getAll("zoom"), pattern || null);
  part("matched").textContent = pattern && `${format(matched, profile.unit)} matched (${percent(matched, profile.total)})`;
}

async function update() {
  const now = view();
  document.documentElement.dataset.theme = now.get("theme") ?? "";
  part("search").value = now.get("search") ?? "";
  timeline.choose(now.has("since") ? ["since", "until"].map((name) => +(now.get(name)?.slice(1) ?? Infinity)) : null);
  drawFlame();
  document.body.classList.add("busy");
  await Promise.all(Object.entries(QUESTIONS).map(([name, question]) => ask(name, question)));
  if (`${view()}` === `${now}`) document.body.classList.remove("busy");
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
part("metric").onchange = ({ target }) => change({ metric: target.value });
part("search").oninput = ({ target }) => change({ search: target.value }, { replace: true });
part("reset").onclick = () => change({ zoom: null, ...NO_WINDOW });
part("theme").onclick = () => {
  const theme = view().get("theme") ?? (prefersDark.matches ? "dark" : "light");
  change({ theme: theme === "dark" ? "light" : "dark" }, { replace: true });
};
part("refresh").onclick = () => {
  for (const question of Object.values(QUESTIONS)) question.asked = null;
  update();
};
onpopstate = prefersDark.onchange = update;
update();
