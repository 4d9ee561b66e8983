//! The flamegraph, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Direction, Options, TextTruncateDirection};

use super::notes::Notes;
use super::{caption, folded};
use crate::analysis::tree::Tree;
use crate::profile::{Profile, TRUNCATED};
use crate::record::CodeKind;
use crate::text::xml_text;

const CROWDED: usize = 2000;
pub(super) const GREY: Color = Color { r: 200, g: 200, b: 200 };

/// Native code is blue, Java green, Python purple, other JIT code yellow and the kernel orange; each name a shade.
pub(super) fn color(kind: CodeKind, name: &str) -> Color {
    let [r, g, b] = match kind {
        CodeKind::Native => [105, 165, 220],
        CodeKind::Java => [95, 195, 95],
        CodeKind::Python => [185, 140, 215],
        CodeKind::Jit => [215, 200, 70],
        CodeKind::Kernel => [220, 140, 60],
    };
    let shade = name.bytes().fold(0_u8, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte)) % 36;
    Color { r: r + shade, g: g + shade, b: b + shade }
}

/// With `reverse`, the graph grows from the innermost frames.
pub fn write(profile: &Profile, reverse: bool, out: &mut dyn Write) -> io::Result<()> {
    if profile.samples.is_empty() {
        return write_empty(profile, out);
    }
    let options = options(profile, caption::headline(profile));
    let tree = Tree::pruned(profile, reverse, least_width(profile.total() as f64, &options));
    let look = |node: usize| {
        let (name, kind) = &tree.labels[tree.label[node]];
        let is_code = name != TRUNCATED && profile.traces.iter().all(|trace| trace.name != *name);
        (folded::frame_name(name), if is_code { color(*kind, name) } else { GREY })
    };
    draw(options, &tree, &tree.value, look, out)
}

/// The width of the thinnest frame that is drawn.
fn least_width(total: f64, options: &Options<'_>) -> u64 {
    ((total * options.min_width / 100.0) as u64).max(1)
}

/// Draws each node of `tree` with its own width, and with the name and the colour that `look` gives it.
///
/// inferno reads folded lines. It would drop the frames that are too thin to see, but only after reading and
/// sorting their text, which is nearly all of a crowded profile's. So the lines stop at those frames.
pub(super) fn draw(
    options: Options<'_>,
    tree: &Tree,
    widths: &[u64],
    look: impl Fn(usize) -> (String, Color),
    out: &mut dyn Write,
) -> io::Result<()> {
    let roots = || tree.tops(0..tree.size.len());
    let total: f64 = roots().map(|root| widths[root] as f64).sum();
    let least = least_width(total, &options);
    let (mut lines, mut colors) = (Vec::new(), PaletteMap::default());
    colors.insert("", GREY);
    let mut pending: Vec<_> = roots().map(|root| (root, String::new())).collect();
    while let Some((node, callers)) = pending.pop() {
        let (name, color) = look(node);
        let stack = callers + &name;
        colors.insert(name, color);
        let mut own = widths[node];
        for child in tree.children(node).filter(|&child| widths[child] >= least) {
            own = own.saturating_sub(widths[child]);
            pending.push((child, format!("{stack};")));
        }
        if own > 0 {
            lines.push(format!("{stack} {own}"));
        }
    }
    let mut options = options;
    options.palette_map = Some(&mut colors);
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}

pub(super) fn options<'a>(profile: &Profile, subtitle: String) -> Options<'a> {
    let mut options = titled(profile.title(), subtitle, profile.metric.unit().name());
    if profile.samples.len() > CROWDED {
        // In percent: about half a pixel. Thinner frames would be most of the file.
        options.min_width = 0.05;
    }
    options
}

pub(super) fn titled<'a>(title: &str, subtitle: String, unit: &str) -> Options<'a> {
    let mut options = Options::default();
    options.title = format!("{title} (click to zoom, Ctrl-F to search)");
    options.subtitle = Some(subtitle);
    options.count_name = unit.to_owned();
    options.bgcolors = Some(BackgroundColor::Grey);
    // A browser opens a picture at its top. With the roots at the bottom, one deep and thin stack, as every
    // JVM has, would leave the first screen blank.
    options.direction = Direction::Inverted;
    options.text_truncate_direction = TextTruncateDirection::Right;
    options
}

/// inferno takes an empty profile for an error. Here it is an answer.
pub(super) fn write_empty(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let lines = [profile.title().to_owned(), caption::headline(profile)];
    write_lines(&[&lines[..], &Notes::of(profile).sentences()].concat(), out)
}

/// A picture that has only words.
pub(super) fn write_lines(lines: &[String], out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{}" font-family="monospace" font-size="12" text-anchor="middle">"#,
        24 * (lines.len() + 1)
    )?;
    for (row, line) in lines.iter().enumerate() {
        let text = xml_text(line);
        writeln!(out, r#"<text x="50%" y="{}">{text}</text>"#, 24 * (row + 1))?;
    }
    writeln!(out, "</svg>")
}
