//! One interpreter, with the names of the frames that it has been seen in.

use std::collections::HashMap;

use memtrace_binary::Binary;
use memtrace_common::address::Bias;
use memtrace_common::frame::Frame;
use memtrace_common::walk::RuntimeWalker;
use memtrace_common::walk::python::PythonFrame;
use memtrace_profile::record::{CodeKind, Function};

use super::calls;
use super::code::Code;
use super::layout::Layout;
use crate::model::{Notice, RawStack};
use crate::runtime::kind::{Detector, Runtime};
use crate::runtime::numbering::Numbering;
use crate::target::TargetMemory;

pub(in crate::runtime) const DETECTOR: Detector =
    Detector { variable_prefix: None, frames_in_memory: Some("Python"), detect: CPython::detect };

/// What has been read is forgotten once it takes this much, since a program can compile code without end.
const MAX_REMEMBERED_BYTES: usize = 8 << 20;
/// Stands for a frame whose code was freed before it could be read, as that of a short module may be.
const UNKNOWN: &str = "[Python code that is gone]";

pub(super) struct CPython {
    release: String,
    /// There is none for a release that is not known.
    layout: Option<Layout>,
    /// The key is a code object's address and identity.
    code: HashMap<(u64, u32), Code>,
    frames: HashMap<PythonFrame, Frame>,
    remembered_bytes: usize,
}

impl CPython {
    fn detect(binary: &Binary, bias: Bias) -> Option<Box<dyn Runtime>> {
        let interpreter = binary.python()?;
        let release = match (interpreter.minor_version, interpreter.is_free_threaded) {
            (Some(minor), true) => format!("CPython 3.{minor}, free-threaded"),
            (Some(minor), false) => format!("CPython 3.{minor}"),
            (None, _) => format!("the CPython in {}", binary.name()),
        };
        Some(Box::new(Self::new(release, Layout::of(interpreter, bias))))
    }

    pub(super) fn new(release: String, layout: Option<Layout>) -> Self {
        Self { release, layout, code: HashMap::new(), frames: HashMap::new(), remembered_bytes: 0 }
    }

    fn code(&mut self, frame: PythonFrame, memory: &TargetMemory) -> Option<&Code> {
        let (key, layout) = ((frame.code, frame.identity), self.layout.as_ref()?);
        if !self.code.contains_key(&key) {
            // The code object may be newer than what has been read of the memory around it.
            memory.reread();
            let code = Code::read(frame, layout, memory)?;
            self.remembered_bytes += code.bytes();
            self.code.insert(key, code);
        }
        self.code.get(&key)
    }

    fn name(
        &mut self,
        frame: PythonFrame,
        memory: &TargetMemory,
        names: &mut Numbering,
    ) -> Option<Frame> {
        if let Some(&known) = self.frames.get(&frame) {
            return Some(known);
        }
        let function = match self.code(frame, memory) {
            Some(code) if code.is_hidden() => return None,
            Some(code) => code.function_at(frame.instruction),
            None => Function { name: UNKNOWN.to_owned(), ..Function::default() },
        };
        let named = names.named(function, CodeKind::Python).unwrap_or_else(|| names.label(UNKNOWN));
        self.remembered_bytes += size_of::<(PythonFrame, Frame)>();
        self.frames.insert(frame, named);
        Some(named)
    }
}

impl Runtime for CPython {
    fn describe(&self) -> String {
        match self.layout {
            Some(_) => format!("{}; Python frames are read from its memory", self.release),
            None => format!("{}, whose layout is not known", self.release),
        }
    }

    fn notice(&self, _: bool) -> Option<Notice> {
        self.layout.is_none().then(|| Notice::UnknownPython { release: self.release.clone() })
    }

    fn walker(&self) -> Option<RuntimeWalker> {
        Some(RuntimeWalker::Python(self.layout?.walker))
    }

    fn name_frames(&mut self, stack: &mut RawStack, memory: &TargetMemory, names: &mut Numbering) {
        if self.remembered_bytes > MAX_REMEMBERED_BYTES {
            (self.code, self.frames, self.remembered_bytes) = Default::default();
        }
        calls::interleave(stack, |frame| self.name(frame, memory, names));
    }
}
