//! Walking a user stack. The kernel runs this walk, and userspace runs it again on the stacks that
//! the kernel hands over.

pub mod hotspot;
pub mod pthread;
pub mod python;
mod walker;

use bytemuck::{Pod, Zeroable};

pub use self::walker::RuntimeWalker;
use crate::arch::{Registers, Rule};
use crate::event;
use crate::frame::{Frame, ModuleId};
use crate::memory::{Memory, Outcome};

/// The deepest user stack that is kept whole. A deeper one loses its outermost frames.
pub const MAX_FRAMES: usize = 256;
/// The most kernel frames in a CPU sample.
pub const MAX_KERNEL_FRAMES: usize = 48;
pub const CAPACITY: usize = MAX_KERNEL_FRAMES + python::MAX_WORDS + MAX_FRAMES;
/// The most calls of [`Walk::advance`] that a walk can take.
pub const MAX_STEPS: usize = python::MAX_WORDS + MAX_FRAMES;

/// All that a walk asks of the process whose stack it walks.
pub trait Target {
    /// The frame at `pc`, and the rule that leads from there to its caller.
    fn locate(&self, pc: u64) -> (Frame, Rule);

    /// Whether the code at `pc` was mapped so lately that `locate` may be wrong about it.
    fn is_new_code(&self, pc: u64) -> bool;

    fn stack(&self) -> impl Memory;

    /// The stack together with the structures that a runtime keeps elsewhere.
    fn stack_and_runtime(&self) -> impl Memory;

    fn hotspot(&self) -> Option<&hotspot::Walker>;

    fn python(&self) -> Option<&python::Walker>;
}

/// A walk's state. It ends in the event that reports the stack, so the kernel sends it from here.
///
/// The frames are the kernel's, then the words of Python's, and then the native ones.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Walk {
    registers: Registers,
    /// Tells this stack from an earlier one with the same frames.
    salt: u64,
    depth: u64,
    chain: python::Cursor,
    /// The indices of Python's words, from the first whose call has not been passed.
    python_next: u64,
    python_end: u64,
    /// The address in the native frame that was left last, until a mark has been found in that frame.
    left_pc: u64,
    pub event: event::Stack,
    pub frames: [Frame; CAPACITY],
}

impl Walk {
    /// Walks from `start` to the end, after the `python` words of the same thread. The kernel cannot loop
    /// like this, so it calls [`Self::begin`] and then has `bpf_loop` call [`Self::advance`].
    pub fn run(start: &Registers, python: &[Frame], target: &impl Target) -> Self {
        let mut walk = Self::zeroed();
        walk.begin(start, 0, 0);
        python.iter().take(python::MAX_WORDS).all(|&word| walk.push_python(word).is_ok());
        (0..MAX_STEPS).all(|_| walk.advance(target));
        walk
    }

    /// Prepares a walk from `start` that leaves the first `kept` frames as they are.
    #[inline(always)]
    pub fn begin(&mut self, start: &Registers, kept: u64, salt: u64) {
        self.registers = *start;
        (self.depth, self.salt, self.left_pc) = (kept, salt, 0);
        (self.python_next, self.python_end) = (kept, kept);
        self.event.outcome = Outcome::TooDeep as u64;
    }

    /// Ends a walk that has only its first `kept` frames, because the stack may not be read.
    #[inline(always)]
    pub fn give_up(&mut self, kept: u64) {
        (self.depth, self.salt) = (kept, 0);
        self.event.outcome = Outcome::Unreadable as u64;
    }

    /// Prepares to walk the Python frames of the thread that has this thread pointer.
    #[inline(always)]
    pub fn begin_python(&mut self, thread_pointer: u64) {
        self.chain = python::Cursor::new(thread_pointer);
    }

    /// Takes one step along the chain of Python frames. Returns false when that has ended, and the native
    /// frames are next.
    #[inline(always)]
    pub fn advance_python(&mut self, target: &impl Target) -> bool {
        let Err(outcome) = self.step_python(target) else { return true };
        if outcome != Outcome::Complete {
            // There is always room for this word, since the native frames have yet to come.
            let _ = self.push_python(Frame::new(ModuleId::PYTHON_CUT, outcome as u64));
        }
        false
    }

    #[inline(always)]
    fn step_python(&mut self, target: &impl Target) -> Result<(), Outcome> {
        let walker = target.python().ok_or(Outcome::Complete)?;
        let found = self.chain.step(walker, &target.stack_and_runtime())?;
        // A step may add three words, and one more may say why the chain was cut.
        if self.depth.wrapping_sub(self.python_next) + 4 > python::MAX_WORDS as u64 {
            return Err(Outcome::TooDeep);
        }
        if let Some([code, place]) = found.frame {
            self.push_python(code)?;
            self.push_python(place)?;
        }
        found.mark.map_or(Ok(()), |mark| self.push_python(mark))
    }

    #[inline(always)]
    fn push_python(&mut self, word: Frame) -> Result<(), Outcome> {
        // Without the black box, the compiler bounds a second word by a test for equality, from which the
        // verifier of Linux 6.1 learns nothing.
        let index = core::hint::black_box(self.depth) as usize;
        *self.frames.get_mut(index).ok_or(Outcome::TooDeep)? = word;
        self.depth += 1;
        self.python_end = self.depth;
        Ok(())
    }

    /// Notes one frame and moves to its caller. Returns false when the walk has ended.
    #[inline(always)]
    pub fn advance(&mut self, target: &impl Target) -> bool {
        if self.pass_python_word(target).is_some() {
            return true;
        }
        let Err(outcome) = self.step(target) else { return true };
        self.event.outcome = outcome as u64;
        false
    }

    /// Moves past the next of Python's words, unless that is a mark which the native walk has yet to pass.
    #[inline(always)]
    fn pass_python_word(&mut self, target: &impl Target) -> Option<()> {
        let (next, walker) =
            ((self.python_next < self.python_end).then_some(self.python_next)?, target.python()?);
        let word = self.frames.get_mut(next as usize)?;
        if word.module() == ModuleId::PYTHON_MARK {
            (self.left_pc != 0 && walker.has_passed(*word, self.left_pc, self.registers.sp))
                .then_some(())?;
            *word = Frame::new(ModuleId::PYTHON_CALL, self.depth.wrapping_sub(self.python_end + 1));
            // This is no address of code, so one native frame serves one call that is known by its code.
            self.left_pc = u64::MAX;
        }
        self.python_next += 1;
        Some(())
    }

    #[inline(always)]
    fn step(&mut self, target: &impl Target) -> Result<(), Outcome> {
        let (frame, rule) = target.locate(self.registers.pc);
        // A runtime's code stays where it is, however much more of it is mapped.
        let is_hotspot = frame.module() == ModuleId::HOTSPOT;
        if !is_hotspot && target.is_new_code(self.registers.pc) {
            return Err(Outcome::NewCode);
        }
        if self.depth.wrapping_sub(self.python_end) >= MAX_FRAMES as u64 {
            return Err(Outcome::TooDeep);
        }
        let place = self.frames.get_mut(self.depth as usize).ok_or(Outcome::TooDeep)?;
        *place = frame;
        self.depth += 1;
        self.left_pc = self.registers.pc;
        if is_hotspot {
            let (walker, memory) = (target.hotspot(), target.stack_and_runtime());
            let walker = walker.ok_or(Outcome::NoRule)?;
            return walker.step(&mut self.registers, &memory, place, &mut self.salt);
        }
        self.registers.step(rule, &target.stack())
    }

    /// The number of frames.
    #[inline(always)]
    pub fn depth(&self) -> u64 {
        self.depth
    }

    #[inline(always)]
    pub fn salt(&self) -> u64 {
        self.salt
    }

    #[inline(always)]
    pub fn outcome(&self) -> Outcome {
        Outcome::from_code(self.event.outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::ONE_WORD;

    /// A stack of `depth` frames of one word each, in code that is new from `new_from` on.
    struct Calls {
        depth: u64,
        new_from: u64,
    }

    impl Memory for Calls {
        fn read(&self, address: u64) -> Option<u64> {
            Some(if address / 8 + 1 < self.depth { address / 8 + 2 } else { 0 })
        }
    }

    impl Target for Calls {
        fn locate(&self, pc: u64) -> (Frame, Rule) {
            (Frame::new(ModuleId(1), pc), ONE_WORD)
        }

        fn is_new_code(&self, pc: u64) -> bool {
            pc >= self.new_from
        }

        fn stack(&self) -> impl Memory {
            self
        }

        fn stack_and_runtime(&self) -> impl Memory {
            self
        }

        fn hotspot(&self) -> Option<&hotspot::Walker> {
            None
        }

        fn python(&self) -> Option<&python::Walker> {
            None
        }
    }

    #[test]
    fn a_walk_keeps_its_frames_and_says_why_it_ended() {
        for (depth, new_from, kept, outcome) in [
            (3, u64::MAX, 3, Outcome::Complete),
            (256, u64::MAX, 256, Outcome::Complete),
            (257, u64::MAX, 256, Outcome::TooDeep),
            (9, 5, 5, Outcome::NewCode),
        ] {
            let walk = Walk::run(&Registers::plain(0, 0, 0), &[], &Calls { depth, new_from });
            assert_eq!((walk.depth(), walk.outcome()), (kept, outcome));
            assert!((0..kept).all(|pc| walk.frames[pc as usize] == Frame::new(ModuleId(1), pc)));
        }
    }
}
