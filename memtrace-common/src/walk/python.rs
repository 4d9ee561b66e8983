//! Follows the chain of CPython's frames in the current thread.
//!
//! Python's frames lie on the heap, so they are walked first, and apart from the native ones. Each call
//! of the interpreter's eval loop runs one or more of them, and leaves a *mark* on the native stack. The
//! native walk then notes where it passes each mark, and userspace puts the two kinds in order.

use bytemuck::{Pod, Zeroable};

use super::pthread;
use crate::arch::pthread::{GUESSES, guess};
use crate::frame::{Frame, ModuleId};
use crate::memory::{Memory, Outcome, read};

/// A frame takes two words and a mark one, so a stack keeps from 191 to 286 Python frames.
pub const MAX_WORDS: usize = 576;
/// The interpreter's pthread key is looked for among the first so many.
const MAX_KEYS: u64 = 64;
/// The most calls of [`Cursor::step`] that a chain can take.
pub const MAX_STEPS: usize = (GUESSES + MAX_KEYS) as usize + MAX_WORDS;

/// From this value on, a frame's `owner` says that it is an entry frame.
const OWNED_BY_C_STACK: u64 = 3;
/// The frame of an eval loop is far smaller than this.
const MAX_LOOP_FRAME_BYTES: u64 = 64 << 10;

/// How a release marks each call of its eval loop.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Marking(u64);

impl Marking {
    /// In 3.9 there is no mark. A call runs one frame, and is known by the address of its code.
    pub const BY_CODE: Self = Self(0);
    /// In 3.10 a call runs one frame, and has a `CFrame`.
    pub const CFRAME_FOR_EACH: Self = Self(1);
    /// In 3.11 a call has a `_PyCFrame`, and runs the frames up to the one that has `is_entry`.
    pub const CFRAME_FOR_SEVERAL: Self = Self(2);
    /// From 3.12 on a call links an entry frame into the chain, which runs no code.
    pub const ENTRY_FRAME: Self = Self(3);
}

/// All that a walk must know of one interpreter. Each number is the offset of a field, unless it says
/// otherwise.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Walker {
    pub marking: Marking,
    /// The start and the length of the eval loop's code, and of the cold part of that.
    pub eval_loop: [[u64; 2]; 2],
    /// The size of pymalloc's pools, or 0 if the interpreter has another allocator.
    pub pool_bytes: u64,
    pub state_thread_id: u64,
    pub state_cframe: u64,
    /// The innermost frame: in the `_PyCFrame` if `is_frame_in_cframe`, and else in the thread state.
    pub current_frame: u64,
    pub is_frame_in_cframe: u64,
    pub cframe_previous: u64,
    pub frame_previous: u64,
    pub frame_code: u64,
    pub frame_instruction: u64,
    /// `is_entry` or `owner`.
    pub frame_kind: u64,
    /// `tlbc_index` in a release whose threads run their own copies of the bytecode, and otherwise 0.
    pub frame_copy: u64,
    pub code_copies: u64,
    /// This is 0 before 3.11, where a frame's instruction is a number and no pointer.
    pub code_bytecode: u64,
    pub code_first_line: u64,
    pub code_name: u64,
    pub code_file: u64,
    pub code_lines: u64,
    /// This is 0 before 3.12.
    pub code_version: u64,
    /// The length of a string or of bytes.
    pub object_length: u64,
    pub ascii_data: u64,
}

/// One Python frame, in the two words that a stack has for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PythonFrame {
    pub code: u64,
    /// Tells the code object from a later one at the same address.
    pub identity: u32,
    /// The position in the bytecode, as the release counts it.
    pub instruction: u32,
}

impl PythonFrame {
    const INSTRUCTION_BITS: u32 = 20;
    pub const NO_INSTRUCTION: u32 = (1 << Self::INSTRUCTION_BITS) - 1;

    #[inline(always)]
    fn pack(self) -> [Frame; 2] {
        let place =
            u64::from(self.identity) << Self::INSTRUCTION_BITS | u64::from(self.instruction);
        [Frame::new(ModuleId::PYTHON_CODE, self.code), Frame::new(ModuleId::PYTHON_PLACE, place)]
    }

    pub fn unpack([code, place]: [Frame; 2]) -> Self {
        Self {
            code: code.address(),
            identity: (place.address() >> Self::INSTRUCTION_BITS) as u32,
            instruction: place.address() as u32 & Self::NO_INSTRUCTION,
        }
    }
}

/// What one step along the chain has found.
pub(super) struct Found {
    pub(super) frame: Option<[Frame; 2]>,
    /// The mark of the call that runs this frame, if the frame is that call's outermost.
    pub(super) mark: Option<Frame>,
}

impl Found {
    const NOTHING: Self = Self { frame: None, mark: None };
}

/// How far the walk of a chain has come.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Cursor {
    /// The thread pointer at first, the thread's descriptor while its state is being looked for, and then 0.
    thread: u64,
    /// This counts the guesses at the descriptor, and after those the keys.
    attempt: u64,
    frame: u64,
    cframe: u64,
}

impl Cursor {
    #[inline(always)]
    pub(super) fn new(thread_pointer: u64) -> Self {
        Self { thread: thread_pointer, attempt: 0, frame: 0, cframe: 0 }
    }

    /// Fails with [`Outcome::Complete`] at the end of the chain, and in a thread that has none.
    #[inline(always)]
    pub(super) fn step(&mut self, walker: &Walker, memory: &impl Memory) -> Result<Found, Outcome> {
        if self.thread != 0 {
            return self.try_key(walker, memory).map(|()| Found::NOTHING).ok_or(Outcome::Complete);
        }
        let frame = self.frame;
        if frame == 0 {
            return Err(Outcome::Complete);
        }
        memory.prefetch(frame);
        self.frame = read(memory, frame.wrapping_add(walker.frame_previous))?;
        let kind = read(memory, frame.wrapping_add(walker.frame_kind))? & 0xff;
        let mark = |address| Some(Frame::new(ModuleId::PYTHON_MARK, address));
        let mark = match walker.marking {
            Marking::ENTRY_FRAME if kind >= OWNED_BY_C_STACK => {
                return Ok(Found { frame: None, mark: mark(frame) });
            }
            Marking::ENTRY_FRAME => None,
            Marking::CFRAME_FOR_SEVERAL if kind == 0 => None,
            Marking::BY_CODE => mark(0),
            _ => {
                let cframe = self.cframe;
                self.cframe = memory.read(cframe.wrapping_add(walker.cframe_previous)).unwrap_or(0);
                mark(cframe)
            }
        };
        Ok(Found { frame: Some(walker.frame(frame, memory)?.pack()), mark })
    }

    /// The interpreter keeps each thread's state under a pthread key, even while the thread has released
    /// the GIL. Which key that is shows in the state, since that points back to its thread.
    #[inline(always)]
    fn try_key(&mut self, walker: &Walker, memory: &impl Memory) -> Option<()> {
        let attempt = self.attempt;
        self.attempt += 1;
        let Some(key) = attempt.checked_sub(GUESSES) else {
            let Some(descriptor) = guess(self.thread, attempt, memory) else {
                return (self.attempt < GUESSES).then_some(());
            };
            (self.thread, self.attempt) = (descriptor, GUESSES);
            return Some(());
        };
        let state = pthread::specific(self.thread, (key < MAX_KEYS).then_some(key)?, memory)?;
        if state != 0
            && memory.read(state.wrapping_add(walker.state_thread_id)) == Some(self.thread)
        {
            self.thread = 0;
            self.cframe = memory.read(state.wrapping_add(walker.state_cframe))?;
            let holder = if walker.is_frame_in_cframe != 0 { self.cframe } else { state };
            self.frame = memory.read(holder.wrapping_add(walker.current_frame))?;
        }
        Some(())
    }
}

impl Walker {
    #[inline(always)]
    fn frame(&self, frame: u64, memory: &impl Memory) -> Result<PythonFrame, Outcome> {
        // From 3.14 on, the low bits of this pointer are tags.
        let code = read(memory, frame.wrapping_add(self.frame_code))? & !7;
        let mut instruction = read(memory, frame.wrapping_add(self.frame_instruction))?;
        if self.code_bytecode != 0 {
            instruction = instruction.wrapping_sub(self.bytecode(frame, code, memory)?);
        }
        Ok(PythonFrame {
            code,
            identity: self.identity(code, memory),
            instruction: (instruction as u32).min(PythonFrame::NO_INSTRUCTION),
        })
    }

    /// The start of the bytecode that a frame runs.
    #[inline(always)]
    fn bytecode(&self, frame: u64, code: u64, memory: &impl Memory) -> Result<u64, Outcome> {
        if self.frame_copy == 0 {
            return Ok(code.wrapping_add(self.code_bytecode));
        }
        let index = read(memory, frame.wrapping_add(self.frame_copy))? & 0xffff_ffff;
        // The array of copies begins with its length.
        read(memory, read(memory, code.wrapping_add(self.code_copies))?.wrapping_add(8 + 8 * index))
    }

    /// A digest of 28 bits of the code object at an address. Code objects are freed, and the next one
    /// gets the same address at once, so userspace names a frame only if it finds the same digest.
    #[inline(always)]
    pub fn identity(&self, code: u64, memory: &impl Memory) -> u32 {
        let field = |base: u64, offset: u64| memory.read(base.wrapping_add(offset)).unwrap_or(0);
        let mix = |digest: u64, word: u64| {
            (digest.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        memory.prefetch(code);
        let (name, file) = (field(code, self.code_name), field(code, self.code_file));
        let serial = if self.code_version == 0 { self.code_first_line } else { self.code_version };
        let own =
            field(code, serial) << 32 ^ field(field(code, self.code_lines), self.object_length);
        // The name and the file are freed with their code, so their contents count too.
        let ending = |string: u64| {
            memory.prefetch(string);
            let length = field(string, self.object_length);
            mix(
                length,
                field(string.wrapping_add(length & 0xffff), self.ascii_data.wrapping_sub(8))
                    >> shift_for(length),
            )
        };
        (mix(mix(mix(0, own), ending(name)), ending(file)) >> 36) as u32
    }

    /// Whether the native frame that was left last, at `pc`, is the call that has this `mark`. The
    /// stack pointer of its caller is `sp`.
    #[inline(always)]
    pub(super) fn has_passed(&self, mark: Frame, pc: u64, sp: u64) -> bool {
        match self.marking {
            Marking::BY_CODE => {
                self.eval_loop.iter().any(|&[start, length]| pc.wrapping_sub(start) < length)
            }
            _ => sp.wrapping_sub(mark.address()).wrapping_sub(1) < MAX_LOOP_FRAME_BYTES,
        }
    }

    /// Whether a block lies in one of pymalloc's pools, which it knows by their headers. pymalloc leaves
    /// a block with `malloc` once it is there, however small it is made, and then `malloc`'s probes count it.
    #[inline(always)]
    pub fn has_served(&self, block: u64, memory: &impl Memory) -> bool {
        if self.pool_bytes == 0 {
            return true;
        }
        let pool = block & self.pool_bytes.wrapping_neg();
        // These are `szidx` and `maxnextoffset`, each the upper half of its word.
        let [class, last] =
            [32, 40].map(|offset| memory.read(pool.wrapping_add(offset)).unwrap_or(0) >> 32);
        class < 32 && last + (class + 1) * 16 == self.pool_bytes
    }
}

/// The last word of a short string begins in its header, which may change. This shifts that part out.
#[inline(always)]
fn shift_for(length: u64) -> u64 {
    (8 * 8_u64.wrapping_sub(length.min(8))) & 63
}
