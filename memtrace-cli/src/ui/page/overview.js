// The verdict of `memtrace leaks`, the account of `memtrace explain` and the last scan of `memtrace heap`, in the words
// that those commands use.

import { NO_PLACE, change } from "./address.js";
import { element, fill, notes, part, withCode } from "./dom.js";
import { format, formatChange } from "./draw.js";

/** What tells a suspect from the others in the address, also when their order changes. */
export const keyOf = ({ trace, calls }) => {
  const { name, source } = calls.find((call) => call.is_origin) ?? calls[0] ?? {};
  return `${trace} ${name} ${source ?? ""}`.trim();
};

export function showOverview({ verdict, account, heap, timeline, processes }) {
  const instead = paragraph("p", "Under Stacks, drag over the timeline to see what has grown in that time.");
  const hasHistory = timeline.moments?.length > 1;
  fill(part("verdict"), verdict.error ? [withCode(verdict.error), hasHistory && instead] : verdictOf(verdict, processes.length > 1));
  fill(part("account"), account.error ? withCode(account.error) : accountOf(account));
  part("scan").hidden = !heap;
  fill(part("heap"), heap && scanOf(heap));
}

const paragraph = (kind, text) => text && element(kind, {}, text);

function verdictOf({ answer, growth, parts, entries, unlisted, innocents, headline, notes: all }, hasSeveral) {
  const [important, minor] = notes(all);
  const entry = ({ title, figures, sentences, stack }) => {
    // The flamegraph merges processes of one name, so it is narrowed to the suspect's own.
    const onclick = () =>
      change({ tab: "stacks", metric: stack.metric, of: hasSeveral && `${stack.trace}`, zoom: stack.path, suspect: keyOf(stack), search: null });
    return element(
      stack ? "button.entry" : "div.entry",
      stack && { onclick },
      element("strong", {}, title),
      element("span.figures", {}, figures),
      sentences.map((sentence) => element("span", {}, withCode(sentence))),
      stack && element("span.link", {}, "Show this stack"),
    );
  };
  return [
    paragraph("p.answer", answer),
    element("div", {}, important),
    paragraph("p", growth),
    element("table", {}, parts.map(([size, name]) => element("tr", {}, element("td.number", {}, size), element("td", {}, name)))),
    element("div", {}, entries.map(entry)),
    unlisted > 0 && paragraph("p", `${unlisted} more are not listed.`),
    paragraph("p", innocents),
    paragraph("p.faint", headline),
    minor,
  ];
}

function accountOf({ headline, all_clear, lines, findings, notes: all }) {
  const share = (bytes) => `${(100 * bytes) / (lines[0].bytes || 1)}%`;
  const line = ({ branches, label, kind, offset, bytes, change: grown, remarks, metric }) => {
    const bar = element("div.bar", {});
    Object.assign(bar.style, { marginLeft: share(offset), width: share(bytes), background: `var(--${kind})` });
    const onclick = () => change({ tab: "stacks", metric, ...NO_PLACE });
    const name = metric ? element("button.link", { onclick, title: "Show the stacks that were traced" }, label) : label;
    return element(
      "tr",
      {},
      element("td.branch", {}, element("span.strokes", {}, branches), element("span", {}, name, " ", element("small.faint", {}, remarks.join("; ")))),
      element("td.number", {}, format(bytes)),
      element("td.number", {}, grown !== null && formatChange(grown)),
      element("td.bars", {}, bar),
    );
  };
  const [first, ...others] = findings.map(({ text, remedy }) => element("div.entry", {}, element("strong", {}, text), element("span", {}, withCode(remedy))));
  return [
    first ?? paragraph("div", all_clear),
    paragraph("p.faint", `These parts are measured every few seconds, or less often while they stay the same. ${headline}`),
    element("table.parts", {}, lines.map(line)),
    others,
    notes(all),
  ];
}

function scanOf({ answer, moment, groups, holders, stacks, notes: all }) {
  const cells = (tag, [bytes, blocks, size], last) => element("tr", {}, [bytes, blocks, size].map((it) => element(`${tag}.number`, {}, it)), last);
  const row = ({ bytes, blocks, size, title, details, is_part }) =>
    cells("td", [bytes, blocks, size], element(is_part ? "td.within" : "td", {}, title, details.map((it) => element("div.faint", {}, it))));
  const table = (heads, rows) => rows.length > 0 && element("table.blocks", {}, cells("th", heads, element("th", {}, heads[3])), rows.map(row));
  return [
    paragraph("p.answer", answer),
    paragraph("p.faint", moment),
    table(["Bytes", "Blocks", "Size", "What"], groups),
    table(["Bytes", "Blocks", "", "Holder, and the way to most of its bytes"], holders),
    table(["", "Sampled", "", "Stack that allocates today"], stacks),
    notes(all),
  ];
}
