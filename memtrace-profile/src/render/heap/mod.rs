//! A scan of a heap as text, as JSON, or as a flamegraph of its holders.

mod json;
mod outline;
mod picture;
pub(super) mod reach;
mod text;

pub use self::json::json;
pub use self::outline::Outline;
pub use self::picture::write_svg;
pub use self::text::write_text;
