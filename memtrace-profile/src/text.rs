//! Makes text from a traced program safe to show.

use std::borrow::Cow;

/// Replaces each character that could steer a terminal or break XML with U+FFFD.
///
/// A traced program chooses the names of its process, files and functions, so every such name passes
/// through here before it is shown.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    if text.contains(is_unsafe) { text.replace(is_unsafe, "\u{fffd}").into() } else { text.into() }
}

/// Like [`printable`], and also escapes the characters that would start markup in an XML element.
pub(crate) fn xml_text(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
