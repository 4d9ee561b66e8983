//! The holders of a heap as a flamegraph, from the roots down to the types of the blocks.

use std::io::{self, Write};

use inferno::flamegraph::color::{Color, PaletteMap};
use inferno::flamegraph::from_lines;

use super::outline::Outline;
use crate::analysis::scan::Scan;
use crate::record::CodeKind;
use crate::render::flame::{self, GREY};
use crate::render::folded::frame_name;
use crate::survey::heap::Path;

const RED: Color = Color { r: 235, g: 110, b: 100 };

pub fn write_svg(scan: &Scan, out: &mut dyn Write) -> io::Result<()> {
    let Outline { answer, moment, .. } = Outline::new(scan, 0);
    let paths = scan.heap.holding.iter().flat_map(|holding| &holding.paths);
    let (mut lines, mut colors) = (Vec::new(), PaletteMap::default());
    colors.insert("", GREY);
    for Path { names, bytes } in paths.filter(|path| path.bytes > 0 && !path.names.is_empty()) {
        let frames: Vec<String> = names.iter().map(|name| frame_name(name)).collect();
        for (depth, frame) in frames.iter().enumerate() {
            let color = match (depth, &**frame) {
                (0, Path::LOST) => RED,
                (0, Path::UNKNOWN | Path::OTHERS) => GREY,
                (0, _) => flame::color(CodeKind::Java, frame),
                (_, _) => flame::color(CodeKind::Native, frame),
            };
            colors.insert(frame, color);
        }
        lines.push(format!("{} {bytes}", frames.join(";")));
    }
    if lines.is_empty() {
        return flame::write_lines(&[answer, moment], out);
    }
    let mut options = flame::titled("Who holds the heap", answer, "bytes");
    options.name_type = "Holder or block:".to_owned();
    options.palette_map = Some(&mut colors);
    from_lines(&mut options, lines.iter().map(String::as_str), out)
}
