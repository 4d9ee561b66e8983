//! The flamegraph, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::{caption, folded};
use crate::analysis::tree::Tree;
use crate::profile::{Profile, TRUNCATED};
use crate::record::CodeKind;
use crate::text::xml_text;

const CROWDED: usize = 2000;
const GREY: Color = Color { r: 200, g: 200, b: 200 };

/// Native code is blue, Java green, Python purple, other JIT code yellow and the kernel orange; each name a shade.
fn color(kind: CodeKind, name: &str) -> Color {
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
    let mut options = options(profile, caption::headline(profile));
    let least = (profile.total() as f64 * options.min_width / 100.0) as u64;
    let (lines, mut colors) = visible(&Tree::new(profile, reverse), least);
    let processes = profile.traces.iter().map(|trace| folded::frame_name(&trace.name));
    for name in processes.chain([TRUNCATED.to_owned(), String::new()]) {
        colors.insert(name, GREY);
    }
    options.palette_map = Some(&mut colors);
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}

/// Folded lines that stop at frames under `least`, and the colours of the rest. inferno would drop those frames
/// too, but only after reading and sorting their text, which is nearly all of a crowded profile's.
fn visible(tree: &Tree, least: u64) -> (Vec<String>, PaletteMap) {
    let (mut lines, mut colors) = (Vec::new(), PaletteMap::default());
    let roots = tree.tops(0..tree.size.len());
    let mut pending: Vec<_> = roots.map(|root| (root, String::new())).collect();
    while let Some((node, callers)) = pending.pop() {
        let (label, kind) = &tree.labels[tree.label[node]];
        let name = folded::frame_name(label);
        let stack = callers + &name;
        colors.insert(&name, color(*kind, &name));
        let mut own = tree.value[node];
        for child in tree.tops(node + 1..node + tree.size[node]) {
            if tree.value[child] >= least {
                own = own.saturating_sub(tree.value[child]);
                pending.push((child, format!("{stack};")));
            }
        }
        if own > 0 {
            lines.push(format!("{stack} {own}"));
        }
    }
    (lines, colors)
}

pub(super) fn options<'a>(profile: &Profile, subtitle: String) -> Options<'a> {
    let mut options = Options::default();
    options.title = profile.title().to_owned();
    options.subtitle = Some(subtitle);
    options.count_name = profile.metric.unit().name().to_owned();
    options.bgcolors = Some(BackgroundColor::Grey);
    if profile.samples.len() > CROWDED {
        // In percent: about half a pixel. Thinner frames would be most of the file.
        options.min_width = 0.05;
    }
    options.text_truncate_direction = TextTruncateDirection::Right;
    options
}

/// inferno takes an empty profile for an error. Here it is an answer.
pub(super) fn write_empty(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let lines = [profile.title().to_owned(), caption::headline(profile)];
    let lines: Vec<_> = lines.into_iter().chain(caption::notices(profile)).collect();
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
