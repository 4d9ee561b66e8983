//! Reports. Each is a function of a profile, of an analysis, or of the traces' summaries.

pub mod caption;
pub mod diff;
pub mod flame;
pub mod folded;
pub mod graph;
pub mod json;
pub mod leaks;
mod picture;
pub mod pprof;
pub mod status;
pub mod top;

use std::borrow::Cow;

/// Names come from the target. This keeps them from steering a terminal or breaking XML.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    if text.contains(is_unsafe) { text.replace(is_unsafe, "\u{fffd}").into() } else { text.into() }
}

fn xml_text(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests;
