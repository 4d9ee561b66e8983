//! The flamegraph, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::{caption, folded, xml_text};
use crate::profile::{Profile, TRUNCATED};
use crate::record::CodeKind;

const CROWDED: usize = 2000;
const GREY: Color = Color { r: 200, g: 200, b: 200 };

/// Native code is blue, Java green, other JIT code yellow and the kernel orange; each name a shade.
fn color(kind: CodeKind, name: &str) -> Color {
    let [r, g, b] = match kind {
        CodeKind::Native => [105, 165, 220],
        CodeKind::Java => [95, 195, 95],
        CodeKind::Jit => [215, 200, 70],
        CodeKind::Kernel => [220, 140, 60],
    };
    let shade = name.bytes().fold(0_u8, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte)) % 36;
    Color { r: r + shade, g: g + shade, b: b + shade }
}

/// With `reverse`, the graph grows from the innermost frames.
pub fn write(profile: &Profile, reverse: bool, out: &mut dyn Write) -> io::Result<()> {
    let lines = folded::lines(profile);
    if lines.is_empty() {
        return write_empty(profile, out);
    }
    let mut colors = PaletteMap::default();
    colors.insert(TRUNCATED, GREY);
    for frame in &profile.frames {
        let name = folded::frame_name(&frame.name());
        let color = color(frame.kind, &name);
        colors.insert(name, color);
    }
    for trace in &profile.traces {
        colors.insert(folded::frame_name(&trace.name), GREY);
    }
    colors.insert("", GREY);
    let mut options = options(profile, caption::headline(profile), reverse);
    options.palette_map = Some(&mut colors);
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}

pub(super) fn options<'a>(profile: &Profile, subtitle: String, reverse: bool) -> Options<'a> {
    let mut options = Options::default();
    options.title = profile.title().to_owned();
    options.subtitle = Some(subtitle);
    options.count_name = profile.metric.unit().name().to_owned();
    options.bgcolors = Some(BackgroundColor::Grey);
    options.reverse_stack_order = reverse;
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
