//! Frames as positions in files. They mean the same in every process, and after it has gone.

use bytemuck::{Pod, Zeroable};

use crate::address::Bias;

const ADDRESS_BITS: u32 = 48;
const ADDRESS_MASK: u64 = (1 << ADDRESS_BITS) - 1;

/// Names an ELF file, and is also the ID of the root page of its unwind table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ModuleId(pub u16);

impl ModuleId {
    /// Code that no file backs, such as a JIT's. Its frames hold absolute addresses.
    pub const NONE: Self = Self(0);
    /// IDs from here up name no file.
    pub const FIRST_RESERVED: Self = Self::PYTHON_CODE;
    /// The two words of a [`PythonFrame`](crate::walk::python::PythonFrame).
    pub const PYTHON_CODE: Self = Self(0xcffb);
    pub const PYTHON_PLACE: Self = Self(0xcffc);
    /// Ends a chain of Python frames that has more, and holds an [`Outcome`](crate::memory::Outcome).
    pub const PYTHON_CUT: Self = Self(0xcffd);
    /// Ends the Python frames of one call of the eval loop, and holds the address of that call's mark.
    pub const PYTHON_MARK: Self = Self(0xcffe);
    /// Replaces a mark that has been passed, and holds the index of the call's native frame.
    pub const PYTHON_CALL: Self = Self(0xcfff);
    /// The IDs from here up to `HOTSPOT` are the tags of Java frames.
    const FIRST_JAVA: Self = Self(0xd000);
    /// A JVM's code cache. Its frames hold absolute addresses.
    pub const HOTSPOT: Self = Self(u16::MAX - 3);
    /// Frames that userspace has named already. They hold the number of a name.
    pub const NAMED: Self = Self(u16::MAX - 2);
    /// A sampling gate. Its frames hold offsets from its start.
    pub const GATE: Self = Self(u16::MAX - 1);
    /// The top bits of every kernel address.
    pub const KERNEL: Self = Self(u16::MAX);

    pub fn is_file(self) -> bool {
        Self::NONE < self && self < Self::FIRST_RESERVED
    }

    pub fn is_hotspot(self) -> bool {
        (Self::FIRST_JAVA..=Self::HOTSPOT).contains(&self)
    }

    pub fn is_python(self) -> bool {
        (Self::PYTHON_CODE..=Self::PYTHON_CALL).contains(&self)
    }
}

/// A module, and an address as its ELF file counts them. For a caller, the address is one less
/// than the return address, so that it lies inside the call.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Frame(pub u64);

impl Frame {
    #[inline(always)]
    pub fn new(module: ModuleId, address: u64) -> Self {
        Self(u64::from(module.0) << ADDRESS_BITS | address & ADDRESS_MASK)
    }

    #[inline(always)]
    pub fn module(self) -> ModuleId {
        ModuleId((self.0 >> ADDRESS_BITS) as u16)
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0 & ADDRESS_MASK
    }
}

/// The value in a table of code ranges: which module lies there, and how far it was moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodeRange(pub u64);

impl CodeRange {
    pub const NONE: Self = Self(0);

    pub fn new(module: ModuleId, bias: Bias) -> Self {
        Self(Frame::new(module, bias.0).0)
    }

    #[inline(always)]
    pub fn frame(self, pc: u64) -> Frame {
        let origin = Frame(self.0);
        Frame::new(origin.module(), pc.wrapping_sub(origin.address()))
    }
}
