//! The runtimes whose frames a walk can step through.

use core::ops::Range;

use super::{hotspot, python};
use crate::address::Address;
use crate::frame::ModuleId;

/// What a walk must know of one runtime in one process. The kernel has a map for each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeWalker {
    HotSpot(hotspot::Walker),
    Python(python::Walker),
}

impl RuntimeWalker {
    /// Where the code lies that the runtime compiles, and the ID that marks that range in a table of code.
    pub fn code(&self) -> Option<(Range<Address>, ModuleId)> {
        match self {
            Self::HotSpot(walker) => {
                let start = Address(walker.code_start);
                Some((start..start + walker.code_length, ModuleId::HOTSPOT))
            }
            Self::Python(_) => None,
        }
    }

    pub fn as_hotspot(&self) -> Option<&hotspot::Walker> {
        match self {
            Self::HotSpot(walker) => Some(walker),
            Self::Python(_) => None,
        }
    }

    pub fn as_python(&self) -> Option<&python::Walker> {
        match self {
            Self::Python(walker) => Some(walker),
            Self::HotSpot(_) => None,
        }
    }
}
