//! Gives each name from a runtime one frame, so that a site stays one stack wherever its code moves.

use std::collections::HashMap;

use memtrace_common::address::Address;
use memtrace_common::frame::{Frame, ModuleId};
use memtrace_profile::record::{CodeKind, Function, Location};

/// Programs can generate methods without end.
const MAX_NAMES: usize = 300_000;

#[derive(Default)]
pub(super) struct Numbering {
    frames: HashMap<Function, Frame>,
    count: u64,
    new: Vec<(Frame, Location)>,
}

impl Numbering {
    /// Returns the frame for a function, or `None` once there are too many names.
    pub(super) fn named(&mut self, function: Function, kind: CodeKind) -> Option<Frame> {
        if let Some(&frame) = self.frames.get(&function) {
            return Some(frame);
        }
        (self.frames.len() < MAX_NAMES).then(|| self.add(function, kind))
    }

    /// The frame for one of memtrace's own few labels, for which there is always room.
    pub(super) fn label(&mut self, name: &'static str) -> Frame {
        let function = Function { name: name.to_owned(), ..Function::default() };
        self.frames.get(&function).copied().unwrap_or_else(|| self.add(function, CodeKind::Native))
    }

    fn add(&mut self, function: Function, kind: CodeKind) -> Frame {
        let frame = self.next();
        self.frames.insert(function.clone(), frame);
        self.rename(frame, function, kind);
        frame
    }

    pub(super) fn unnamed(&mut self, address: Address) -> Frame {
        let frame = self.next();
        self.new.push((frame, Location::anonymous(address.0)));
        frame
    }

    pub(super) fn rename(&mut self, frame: Frame, function: Function, kind: CodeKind) {
        let library = match kind {
            CodeKind::Java => "[java]",
            CodeKind::Python => "[python]",
            CodeKind::Jit => "[jit]",
            CodeKind::Native | CodeKind::Kernel => "[memtrace]",
        };
        let (library, functions) = (library.to_owned(), vec![function]);
        self.new.push((frame, Location { kind, library, functions, ..Location::default() }));
    }

    pub(super) fn take_new(&mut self) -> Vec<(Frame, Location)> {
        std::mem::take(&mut self.new)
    }

    fn next(&mut self) -> Frame {
        self.count += 1;
        Frame::new(ModuleId::NAMED, self.count)
    }
}
