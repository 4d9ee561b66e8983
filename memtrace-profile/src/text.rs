//! Text from outside: reading what a user has saved, and showing what a traced program has named.

use std::borrow::Cow;
use std::path::Path;
use std::{fs, io};

/// Reads a text file as an editor or a shell has saved it: in UTF-8, or as its byte-order mark says.
pub fn read_saved(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    if has_errors || text.contains('\0') {
        return Err(io::Error::other("it is not UTF-8. Save the file as UTF-8"));
    }
    Ok(text.into_owned())
}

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
