// The view lives in the page's address, after the #, so that it can be bookmarked and the Back button undoes a step.

/** The keys that choose processes, a time and stacks. They are named as the command line's options are. */
export const SELECTION = [
  "trace", "pid", "name", "container", "pod", "namespace", "previous",
  "since", "until", "at", "focus", "ignore", "interpreter-frames",
];

/** These keys say where in the stacks the reader is, which means nothing under another selection. */
export const NO_PLACE = { zoom: null, suspect: null, of: null };

export const view = () => new URLSearchParams(location.hash.slice(1));

/** The part of the view that has these keys. */
export const only = (keys) => new URLSearchParams([...view()].filter(([key]) => keys.includes(key)));

/** Each value is a text, a list of texts, or null to remove the key. Listeners of `viewchange` then redraw. */
export function change(changes, { replace = false } = {}) {
  const next = view();
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value || []].flat()) next.append(name, each);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
  dispatchEvent(new Event("viewchange"));
}

addEventListener("popstate", () => dispatchEvent(new Event("viewchange")));
