//! An explanation as SVG: the tree, with a bar for each part that lies under the bar of its parent.

use std::io::{self, Write};

use super::outline::{Detail, Line, lines};
use super::text::{ALL_CLEAR, headline};
use crate::analysis::explain::Explanation;
use crate::render::notes::Notes;
use crate::survey::Kind;
use crate::text::xml_text;
use crate::units::{bytes, signed_bytes};

/// The picture is laid out as text is, in cells of this many pixels.
const CELL_WIDTH: f64 = 7.85;
const CELL_HEIGHT: usize = 20;
/// The widths of the columns, in cells.
const MAX_LABEL: usize = 60;
const FIGURE: usize = 12;
const BAR: usize = 40;
const MIN_WIDTH: usize = 120;
/// The bars leave room for the limit unless it is over this many times the memory.
const MAX_LIMIT_RATIO: u64 = 5;

pub fn write_svg(explanation: &Explanation, detail: Detail, out: &mut dyn Write) -> io::Result<()> {
    let lines = lines(explanation, detail);
    let label = |line: &Line| format!("{}{}", line.branches, line.label);
    let label_cells =
        lines.iter().map(|it| label(it).chars().count()).fold(0, usize::max).min(MAX_LABEL);
    let bar_start = label_cells + FIGURE * (1 + usize::from(explanation.before.is_some())) + 2;
    let remark_cells =
        lines.iter().map(|it| it.remarks.join("; ").chars().count()).fold(0, usize::max);
    let cells = (bar_start + BAR + 2 + remark_cells).max(MIN_WIDTH);

    let mut page = Page::default();
    let mut findings = explanation.findings.iter();
    match findings.next() {
        Some(first) => page.paragraphs(&first.text, &first.remedy),
        None => page.paragraphs(ALL_CLEAR, ""),
    }
    page.paragraphs("", &headline(explanation));

    let whole = explanation.root.bytes.max(1);
    let limit = explanation.limit_bytes().filter(|&it| it / MAX_LIMIT_RATIO <= whole);
    let x = |bytes: u64| {
        left(bar_start)
            + BAR as f64 * CELL_WIDTH * bytes as f64 / whole.max(limit.unwrap_or(0)) as f64
    };
    let top = page.row * CELL_HEIGHT;
    for line in &lines {
        let change = line.change.map(signed_bytes).unwrap_or_default();
        let figures = format!("{:>FIGURE$}{change:>FIGURE$}", bytes(line.bytes));
        page.text(0, &label(line).chars().take(label_cells).collect::<String>(), "");
        page.text(label_cells, figures.trim_end(), "");
        page.text(bar_start + BAR + 2, &line.remarks.join("; "), r##" fill="#556""##);
        page.body += &format!(
            r#"<rect x="{:.1}" y="{}" width="{:.1}" height="14" fill="{}"><title>{}: {}</title></rect>"#,
            x(line.offset),
            page.row * CELL_HEIGHT + 10,
            (x(line.bytes) - x(0)).max(1.0),
            color(line.kind),
            xml_text(&line.label),
            bytes(line.bytes)
        );
        page.row += 1;
    }
    if let Some(limit) = limit {
        let (x, bottom) = (x(limit), page.row * CELL_HEIGHT + 10);
        page.body += &format!(
            r##"<path d="M{x:.1} {}V{bottom}" stroke="#c22" stroke-dasharray="4 3"/><text x="{x:.1}" y="{top}" fill="#c22" text-anchor="middle">limit {}</text>"##,
            top + 4,
            bytes(limit)
        );
    }
    page.row += 1;
    findings.for_each(|finding| page.paragraphs(&finding.text, &finding.remedy));
    for note in Notes::from_sentences(&explanation.notices).sentences() {
        page.paragraphs("", &format!("Note: {note}"));
    }
    let (width, height) = (left(cells + 2), (page.row + 1) * CELL_HEIGHT);
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height}" viewBox="0 0 {width:.0} {height}" font-family="monospace" font-size="13" xml:space="preserve" style="max-width: 100%; height: auto">
<style>text {{ white-space: pre }}</style><rect width="100%" height="100%" fill="white"/>
{}</svg>"#,
        page.body
    )
}

/// The left edge of a column of cells, in pixels.
fn left(cell: usize) -> f64 {
    (cell + 2) as f64 * CELL_WIDTH
}

/// The web page's style sheet has the same colours.
fn color(kind: Kind) -> &'static str {
    match kind {
        Kind::Cgroup | Kind::Process => "#8a94a6",
        Kind::Malloc | Kind::MallocInUse => "#3f7fe0",
        Kind::MallocFree => "#9cc4f5",
        Kind::JavaHeap | Kind::GoHeap | Kind::PythonArenas => "#4caf6a",
        Kind::ThreadStacks => "#a779d9",
        Kind::Mapped => "#e8912d",
        Kind::SharedMemory => "#dd6a9b",
        Kind::Files => "#45b5b0",
        Kind::PageCache => "#b5dcd3",
        Kind::Sockets | Kind::Kernel => "#a9825a",
        Kind::Unexplained => "#d4b83a",
    }
}

/// The picture so far, and the row that is being filled.
#[derive(Default)]
struct Page {
    body: String,
    row: usize,
}

impl Page {
    fn text(&mut self, cell: usize, text: &str, attributes: &str) {
        let (x, y) = (left(cell), (self.row + 1) * CELL_HEIGHT + 2);
        self.body +=
            &format!("<text x=\"{x:.0}\" y=\"{y}\"{attributes}>{}</text>\n", xml_text(text));
    }

    /// Adds a bold paragraph and a plain one, either of which may be empty, and a blank row.
    fn paragraphs(&mut self, bold: &str, plain: &str) {
        for (text, attributes) in [(bold, r#" font-weight="bold""#), (plain, "")] {
            for line in textwrap::wrap(text, MIN_WIDTH).iter().filter(|it| !it.is_empty()) {
                self.text(0, line, attributes);
                self.row += 1;
            }
        }
        self.row += 1;
    }
}
