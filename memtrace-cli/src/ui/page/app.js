// Asks memtrace for what the view needs, follows a live trace, and rides out a lost connection.

import { SELECTION, change, only, view } from "./address.js";
import { showControls } from "./controls.js";
import { part } from "./dom.js";
import { showOverview } from "./overview.js";
import { showStacks } from "./stacks.js";
import { Timeline } from "./timeline.js";

const MIN_PAUSE_MS = 2000;
/** The page waits this many times as long as the last answer took, so that it cannot keep a daemon busy. */
const PAUSE_FACTOR = 4;
/** An answer that has taken this long is called late. */
const LATE_MS = 5000;

const timeline = new Timeline(part("timeline"), part("legend"), (window) =>
  change({ since: window && `@${window[0]}`, until: window && `@${window[1]}` }),
);

/** The answers on show, each with the question that it answers. They are always of one moment. */
let shown = { overview: null, stacks: null };
/** Why the last attempt failed, and whether that was for a lost connection. */
let failure = null;
let isPaused = false;
/** The last live moment that was shown. A paused page stays at it, whatever is selected. */
let heldAt = null;
let isLate = false;
let isOpening = !view().has("tab");
let attempt = null;
let timer = null;

async function ask(question, signal) {
  const received = async (response) => [response.status, await (response.ok ? response.json() : response.text())];
  const [status, body] = await fetch(question, { signal })
    .then(received)
    .catch(() => [0, "`memtrace ui` does not answer. Is it still running?"]);
  if (status === 200) return body;
  throw Object.assign(new Error(body), { isLost: status !== 400 });
}

/**
 * The moment that the view shows, unless that is simply the end of the history. A window that has an end is judged as
 * of that end, so a suspect's stack is shown as of then too.
 */
function momentOf(overview) {
  const now = view();
  const isAtWindowsEnd = now.has("until") && !now.has("at") && (now.get("tab") === "overview" || now.has("suspect"));
  return (isAtWindowsEnd && overview.verdict.at_ms) || overview.live_at_ms;
}

/** Asks for what the view lacks. With `isRefresh`, it asks for a new moment too. */
async function load({ isRefresh = false } = {}) {
  attempt?.abort();
  clearTimeout(timer);
  const { signal } = (attempt = new AbortController());
  const begun = performance.now();
  timer = setTimeout(() => {
    isLate = true;
    draw();
  }, LATE_MS);
  let { overview, stacks } = shown;
  try {
    const question = `overview?${only(SELECTION)}`;
    if (isRefresh || failure || overview?.question !== question) {
      const held = isPaused && !isRefresh && heldAt ? `&held=${heldAt}` : "";
      [overview, stacks] = [{ question, ...(await ask(question + held, signal)) }, null];
    }
    if (view().get("tab") === "stacks") {
      const parameters = only([...SELECTION, "metric"]);
      const moment = momentOf(overview);
      if (moment) parameters.set("at", `@${moment / 1000}`);
      if (moment !== overview.live_at_ms) parameters.delete("until");
      if (view().has("of")) parameters.set("trace", view().get("of"));
      const question = `stacks?${parameters}`;
      if (stacks?.question !== question) stacks = { question, ...(await ask(question, signal)) };
    }
    if (signal.aborted) return;
    [shown, failure, heldAt] = [{ overview, stacks }, null, overview.live_at_ms ?? heldAt];
  } catch (error) {
    if (signal.aborted) return;
    failure = error;
  }
  clearTimeout(timer);
  [attempt, isLate] = [null, false];
  // Heap dumps have only stacks, so their page opens on those.
  const isBare = isOpening && overview?.verdict.error && overview.account.error && overview.is_final;
  isOpening = false;
  if (isBare) return change({ tab: "stacks" }, { replace: true });
  draw();
  timer = setTimeout(follow, Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * Math.min(performance.now() - begun, 15_000)));
}

/** Even history that has ended is asked for again, since a restarted container may add to it. */
function follow() {
  const isWanted = failure ? failure.isLost : !isPaused && !shown.overview.is_final;
  if (isWanted && !document.hidden) load({ isRefresh: true });
}

function draw() {
  const { overview, stacks } = shown;
  document.body.classList.toggle("busy", attempt !== null && !overview);
  showControls(overview, { failure, isPaused, isLate, moment: overview && momentOf(overview) });
  if (!overview) return;
  showOverview(overview);
  showStacks(stacks, overview);
  timeline.show(overview.timeline, overview.zone);
}

part("refresh").onclick = () => load({ isRefresh: true });
part("pause").onclick = () => {
  isPaused = !isPaused;
  // Loading again without a new moment drops an answer that is on its way.
  load({ isRefresh: !isPaused });
};
document.addEventListener("visibilitychange", () => attempt ?? follow());
addEventListener("viewchange", () => {
  draw();
  load();
});

// An address without a tab is new, so it starts from the options that `memtrace ui` was given.
const start = {};
if (isOpening) {
  const options = await (await fetch("options")).json();
  for (const [name, value] of options.filter(([name]) => !view().has(name))) (start[name] ??= []).push(value);
  start.tab = view().has("zoom") || view().has("search") ? "stacks" : "overview";
}
change(start, { replace: true });
