//! Gives each name of JIT code one frame, so that a site stays one stack wherever its code moves.

use std::collections::HashMap;

use memtrace_common::unwind::{Frame, ModuleId};
use memtrace_profile::record::{CodeKind, Function, Location};

/// Programs can generate methods without end.
const MAX_NAMES: usize = 300_000;

#[derive(Default)]
pub(super) struct Numbering {
    frames: HashMap<Function, Frame>,
    count: u64,
    pub(super) new: Vec<(Frame, Location)>,
}

impl Numbering {
    /// `None` once there are too many.
    pub(super) fn named(&mut self, function: Function, kind: CodeKind) -> Option<Frame> {
        if let Some(&frame) = self.frames.get(&function) {
            return Some(frame);
        }
        let frame = (self.frames.len() < MAX_NAMES).then(|| self.next())?;
        self.frames.insert(function.clone(), frame);
        self.rename(frame, function, kind);
        Some(frame)
    }

    pub(super) fn unnamed(&mut self, address: u64) -> Frame {
        let frame = self.next();
        self.new.push((frame, Location::anonymous(address)));
        frame
    }

    pub(super) fn rename(&mut self, frame: Frame, function: Function, kind: CodeKind) {
        let library = if kind == CodeKind::Java { "[java]" } else { "[jit]" }.to_owned();
        let functions = vec![function];
        self.new.push((frame, Location { kind, library, functions, ..Location::default() }));
    }

    fn next(&mut self) -> Frame {
        self.count += 1;
        Frame::new(ModuleId::NAMED, self.count)
    }
}
