// The top of the page: what is selected, whether the page is live, and what has gone wrong.

import { NO_PLACE, SELECTION, change, view } from "./address.js";
import { element, fill, part } from "./dom.js";
import { format, formatTime } from "./draw.js";

const MAX_KILLS = 3;
const NO_WINDOW = { since: null, until: null, at: null };
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const inputs = [...part("selection").querySelectorAll("input")];

const chooseTrace = (trace) => change({ trace: `${trace}`, previous: null, ...NO_WINDOW, ...NO_PLACE });

/** `overview` is the last answer, or null before the first. */
export function showControls(overview, connection) {
  const now = view();
  document.documentElement.dataset.theme = now.get("theme") ?? "";
  for (const tab of ["overview", "stacks"]) {
    part(tab).hidden = tab !== now.get("tab");
    part(`show-${tab}`).ariaPressed = !part(tab).hidden;
  }
  showSelection(overview?.zone ?? ["UTC", 0], overview?.processes ?? []);
  showProcesses(overview?.processes ?? [], connection.failure?.isLost);
  showKills(overview?.processes ?? []);
  showState(overview, connection);
}

function showSelection(zone, processes) {
  const readable = (name, value) => {
    if (name === "trace" || name === "of") return processes.find((it) => `${it.trace}` === value)?.name ?? value;
    return (name in NO_WINDOW && value.startsWith("@") && formatTime(1000 * value.slice(1), zone)) || value;
  };
  for (const input of inputs) {
    // An input is left alone while its key is unchanged, since its user may be typing.
    const value = readable(input.name, view().get(input.name) ?? "");
    if (input.defaultValue !== value) input.value = input.defaultValue = value;
  }
  const chip = ([name, value]) => {
    const onclick = () => change({ [name]: view().getAll(name).filter((other) => other !== value) });
    const text = value === "true" ? name : `${name === "of" ? "stacks of" : name} ${readable(name, value)}`;
    return element("button.chip", { type: "button", name, title: `Undo: ${text}`, onclick }, element("span", {}, text), "×");
  };
  fill(part("chosen"), [...view()].filter(([name]) => name === "of" || SELECTION.includes(name)).map(chip));
}

function showProcesses(processes, isLost) {
  const option = ({ trace, name, heap_bytes, end }) =>
    element("option", { value: trace }, `${name} · traced heap ${format(heap_bytes)} · ${end ?? (isLost ? "state unknown" : "live")}`);
  fill(part("processes"), element("option", { value: "" }, view().has("previous") ? "The processes that ended last" : "All current processes"), processes.map(option));
  const chosen = view().get("trace") ?? "";
  // Setting the value again would move the highlight in a list that is open.
  if (part("processes").value !== chosen) part("processes").value = chosen;
}

/** A limit counts more than the process that was killed, so the button chooses its container and not its trace. */
function showKills(processes) {
  const kills = processes.filter((it) => it.was_oom_killed && !view().has("previous"));
  const latest = kills.filter((it, index) => kills.findIndex(({ container }) => container === it.container) === index);
  const kill = ({ name, end, container }) => {
    const onclick = () => change({ tab: "overview", previous: "true", container, trace: null, ...NO_WINDOW, ...NO_PLACE });
    return element("span", {}, `${name} ${end}. `, element("button", { onclick }, "Show what filled it"));
  };
  fill(part("kills"), latest.slice(0, MAX_KILLS).map(kill));
}

function showState(overview, { failure, isPaused, isLate, moment }) {
  moment ??= overview?.verdict.at_ms ?? overview?.timeline.moments?.at(-1);
  const [state, words] = [
    [failure?.isLost, "lost", "Connection lost"],
    [isLate, "paused", "Waiting for an answer"],
    [!overview, "paused", "Loading"],
    [overview?.is_stand_in, "lost", "The daemon has stopped"],
    [failure || isPaused, "paused", "Paused"],
    [overview?.live_at_ms, "live", "Live"],
    [true, "past", "History"],
  ].find(([holds]) => holds).slice(1);
  part("state").className = state;
  fill(part("state"), words, moment && ` · as of ${formatTime(moment, overview.zone)}`);
  part("pause").hidden = Boolean(overview?.is_final);
  fill(part("pause"), isPaused ? "Resume" : "Pause");

  const kept = "The page keeps what it last got, and tries again by itself.";
  const lost = failure?.isLost && `The connection is lost. ${kept} The cause: ${failure.message}`;
  const refused = failure && `This selection cannot be shown, so the page keeps the last one. ${failure.message}`;
  const stored = overview?.is_stand_in && "No daemon is running. This is the history that it stored. The page follows again when one starts.";
  fill(part("problem"), lost || refused || stored);
}

for (const tab of ["overview", "stacks"]) part(`show-${tab}`).onclick = () => change({ tab });
for (const input of inputs) input.onchange = () => change({ [input.name]: input.value.trim() });
part("processes").onchange = ({ target }) => chooseTrace(target.value);
part("theme").onclick = () => {
  const theme = view().get("theme") ?? (prefersDark.matches ? "dark" : "light");
  change({ theme: theme === "dark" ? "light" : "dark" }, { replace: true });
};
prefersDark.onchange = () => change({}, { replace: true });
