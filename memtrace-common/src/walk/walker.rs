//! The runtimes whose frames a walk can step through.

use core::ops::Range;

use super::hotspot;
use crate::address::Address;
use crate::frame::ModuleId;

/// What a walk must know of one runtime in one process. The kernel has a map for each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeWalker {
    HotSpot(hotspot::Walker),
}

impl RuntimeWalker {
    /// Where the runtime's code lies, and the ID that marks that range in a table of code.
    pub fn code(&self) -> (Range<Address>, ModuleId) {
        match self {
            Self::HotSpot(walker) => {
                let start = Address(walker.code_start);
                (start..start + walker.code_length, ModuleId::HOTSPOT)
            }
        }
    }

    pub fn as_hotspot(&self) -> Option<&hotspot::Walker> {
        match self {
            Self::HotSpot(walker) => Some(walker),
        }
    }
}
