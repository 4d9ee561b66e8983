//! Where the memory is: as text, as a picture, or as JSON.

mod json;
mod outline;
mod pair;
mod picture;
mod text;

pub use self::json::json;
pub use self::outline::{Detail, Line, lines};
pub use self::picture::write_svg;
pub use self::text::{ALL_CLEAR, headline, write_text};
