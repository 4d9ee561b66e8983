//! Walks and names a Python thread in memory that is the fuzzer's.

use memtrace_common::arch::{Registers, Rule};
use memtrace_common::frame::{Frame, ModuleId};
use memtrace_common::memory::Memory;
use memtrace_common::walk::pthread::{MUSL_BYTES, MUSL_VALUES};
use memtrace_common::walk::{MAX_STEPS, Target, Walk, hotspot, python};

use super::interpreter::CPython;
use super::layout::Layout;
use crate::model::RawStack;
use crate::runtime::kind::Runtime;
use crate::runtime::numbering::Numbering;
use crate::target::TargetMemory;

/// The descriptor of the thread, which [`seed`] gives a state.
const THREAD: u64 = 8;

struct Thread<'a> {
    memory: &'a TargetMemory,
    walker: python::Walker,
}

impl Target for Thread<'_> {
    fn locate(&self, pc: u64) -> (Frame, Rule) {
        (Frame::new(ModuleId::NONE, pc), Rule::UNKNOWN)
    }

    fn is_new_code(&self, _: u64) -> bool {
        false
    }

    fn stack(&self) -> impl Memory {
        self.memory
    }

    fn stack_and_runtime(&self) -> impl Memory {
        self.memory
    }

    fn hotspot(&self) -> Option<&hotspot::Walker> {
        None
    }

    fn python(&self) -> Option<&python::Walker> {
        Some(&self.walker)
    }
}

/// The memory of a thread with one frame. Its first byte chooses the release.
pub(crate) fn seed() -> Vec<u8> {
    let [keys, state, frame, code, name, table, types] = [144, 160, 352, 480, 640, 720, 800];
    let mut words = [0_u64; 112];
    for (address, word) in [
        (0, 4),
        (THREAD, THREAD),
        (THREAD + MUSL_VALUES, keys),
        (keys, state),
        (state + 152, THREAD),
        (state + 72, frame),
        (frame, code),
        (frame + 56, code + 200),
        (code + 112, name),
        (code + 128, name),
        (code + 136, table),
        (name + 8, types - 24),
        (name + 16, 1),
        (name + 32, 0x64),
        (name + 40, b'f'.into()),
        (table + 8, types - 16),
        (table + 16, 3),
        (table + 32, 0xd8),
        (types, types + 16),
        (types + 8, types + 24),
        (types + 16, u64::from_le_bytes(*b"str\0\0\0\0\0")),
        (types + 24, u64::from_le_bytes(*b"bytes\0\0\0")),
    ] {
        words[address as usize / 8] = word;
    }
    bytemuck::cast_slice(&words).to_vec()
}

/// Returns the names that it has found.
pub(crate) fn run(memory: &TargetMemory) -> Option<Vec<String>> {
    let [release, is_free_threaded, ..] = memory.read(0)?.to_le_bytes();
    let layout = Layout::of_release(9 + release % 6, is_free_threaded % 2 == 1)?;
    let (thread, mut walk) =
        (Thread { memory, walker: layout.walker }, <Walk as bytemuck::Zeroable>::zeroed());
    walk.begin(&Registers::plain(memory.read(16)?, memory.read(24)?, memory.read(32)?), 0, 0);
    walk.begin_python(THREAD + MUSL_BYTES);
    assert!(
        !(0..python::MAX_STEPS).all(|_| walk.advance_python(&thread)),
        "the chain's walk must end"
    );
    (0..MAX_STEPS).all(|_| walk.advance(&thread));
    layout.walker.has_served(memory.read(40)?, memory);

    let mut stack = RawStack::new(walk.frames[..walk.depth() as usize].into(), walk.outcome());
    let mut names = Numbering::default();
    CPython::new(String::new(), Some(layout)).name_frames(&mut stack, memory, &mut names);
    assert!(!stack.frames.iter().any(|frame| frame.module().is_python()));
    Some(
        names
            .take_new()
            .into_iter()
            .flat_map(|(_, location)| location.functions)
            .map(|it| it.name)
            .collect(),
    )
}
