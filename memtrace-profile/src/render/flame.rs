//! The flamegraph, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, BasicPalette, Color, Palette, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::{caption, folded};
use crate::profile::{Metric, Profile};
use crate::record::CodeKind;

const GREY: Color = Color { r: 200, g: 200, b: 200 };
const KERNEL: Color = Color { r: 240, g: 160, b: 70 };

/// With `reverse`, the graph grows from the innermost frames.
pub fn write(profile: &Profile, reverse: bool, out: &mut dyn Write) -> io::Result<()> {
    let lines = folded::lines(profile);
    if lines.is_empty() {
        return write_empty(profile, out);
    }
    let mut colors = PaletteMap::default();
    colors.insert(folded::TRUNCATED, GREY);
    for frame in profile.frames.iter().filter(|frame| frame.kind == CodeKind::Kernel) {
        colors.insert(folded::frame_name(&frame.name()), KERNEL);
    }
    let mut options = Options::default();
    options.title = profile.title().to_owned();
    options.subtitle = Some(caption::headline(profile));
    options.count_name = profile.metric.unit().name().to_owned();
    options.colors = Palette::Basic(if profile.metric == Metric::Cpu {
        BasicPalette::Red
    } else {
        BasicPalette::Aqua
    });
    options.bgcolors = Some(BackgroundColor::Grey);
    options.palette_map = Some(&mut colors);
    options.deterministic = true;
    options.reverse_stack_order = reverse;
    options.text_truncate_direction = TextTruncateDirection::Right;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}

/// inferno takes an empty profile for an error. Here it is an answer.
fn write_empty(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let lines = [profile.title().to_owned(), caption::headline(profile)];
    let lines: Vec<_> = lines.into_iter().chain(caption::notices(profile)).collect();
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{}" font-family="monospace" font-size="12" text-anchor="middle">"#,
        24 * (lines.len() + 1)
    )?;
    for (row, line) in lines.iter().enumerate() {
        let text = line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        writeln!(out, r#"<text x="50%" y="{}">{text}</text>"#, 24 * (row + 1))?;
    }
    writeln!(out, "</svg>")
}
