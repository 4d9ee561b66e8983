//! Follows each part back to the start of the window, to give its change.

use crate::analysis::explain::Explanation;
use crate::survey::Part;

/// A part, and the same part at the start of the window.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    now: &'a Part,
    before: Before<'a>,
}

#[derive(Clone, Copy)]
enum Before<'a> {
    /// No window was asked for, or the earlier survey did not look this deep.
    Unknown,
    Absent,
    Present(&'a Part),
}

impl<'a> Pair<'a> {
    pub(super) fn root(explanation: &'a Explanation) -> Self {
        let before =
            explanation.before.as_ref().map_or(Before::Unknown, |(_, root)| Before::Present(root));
        Self { now: &explanation.root, before }
    }

    pub(super) fn now(self) -> &'a Part {
        self.now
    }

    pub(super) fn change(self) -> Option<i64> {
        match self.before {
            Before::Unknown => None,
            Before::Absent => Some(self.now.bytes as i64),
            Before::Present(before) => Some(self.now.bytes.wrapping_sub(before.bytes) as i64),
        }
    }

    pub(super) fn parts(self) -> impl Iterator<Item = Self> {
        self.now.parts.iter().map(move |now| {
            let before = match self.before {
                Before::Present(outer) if outer.parts.is_empty() && outer.bytes > 0 => {
                    Before::Unknown
                }
                Before::Present(outer) => {
                    outer.counterpart(now).map_or(Before::Absent, Before::Present)
                }
                other => other,
            };
            Self { now, before }
        })
    }
}
