//! Reports. Each is a function of a profile or of the traces' summaries.

pub mod caption;
pub mod flame;
pub mod folded;
pub mod json;
pub mod status;

use std::borrow::Cow;

/// Names come from the target. This keeps them from steering a terminal or breaking XML.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    if text.contains(is_unsafe) { text.replace(is_unsafe, "\u{fffd}").into() } else { text.into() }
}

#[cfg(test)]
mod tests;
