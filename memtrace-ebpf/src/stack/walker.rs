//! Runs the walk on the current thread, and tells userspace about each stack once.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::cty::c_void;
use aya_ebpf::helpers::generated::{bpf_get_stack, bpf_loop, bpf_ringbuf_output};
use memtrace_common::arch::{Registers, Rule};
use memtrace_common::event::{Kind, Stack};
use memtrace_common::frame::{Frame, ModuleId};
use memtrace_common::ledger::{StackHash, StackKey};
use memtrace_common::memory::{Memory, Outcome};
use memtrace_common::shared::Shared;
use memtrace_common::trace::MAX_STACKS;
use memtrace_common::walk::{
    CAPACITY, MAX_KERNEL_FRAMES, MAX_STEPS, Target, Walk, hotspot, python,
};

use super::tables::locate;
use super::user::UserStack;
use crate::maps::{EVENTS, HOTSPOT_WALKERS, PYTHON_WALKERS, STACKS, clock, find};
use crate::ring::{self, Share};
use crate::task::{Task, context_pointer, field};
use crate::trace::Trace;

/// The current thread, with its trace's view of the code as it stood when the walk began.
#[repr(C)]
struct CurrentThread {
    stack: UserStack,
    trace: u64,
    code_ranges: u64,
    new_code_start: u64,
    new_code_length: u64,
}

impl Target for CurrentThread {
    #[inline(always)]
    fn locate(&self, pc: u64) -> (Frame, Rule) {
        locate(self.code_ranges, pc)
    }

    #[inline(always)]
    fn is_new_code(&self, pc: u64) -> bool {
        pc.wrapping_sub(self.new_code_start) < self.new_code_length
    }

    #[inline(always)]
    fn stack(&self) -> impl Memory {
        &self.stack
    }

    #[inline(always)]
    fn stack_and_runtime(&self) -> impl Memory {
        &self.stack
    }

    #[inline(always)]
    fn hotspot(&self) -> Option<&hotspot::Walker> {
        // In a global function, Linux 6.1 wants a key to lie on the stack.
        find(&HOTSPOT_WALKERS, &core::hint::black_box(self.trace))
    }

    #[inline(always)]
    fn python(&self) -> Option<&python::Walker> {
        find(&PYTHON_WALKERS, &core::hint::black_box(self.trace))
    }
}

/// The scratch space of a walk, which must lie in a map value.
#[repr(C)]
pub(crate) struct StackWalker {
    thread: CurrentThread,
    start: Registers,
    walk: Walk,
}

impl StackWalker {
    #[inline(always)]
    pub(crate) fn stack(&mut self) -> &mut UserStack {
        &mut self.thread.stack
    }

    /// The registers from which [`Self::run`] walks.
    #[inline(always)]
    pub(crate) fn start(&mut self) -> &mut Registers {
        &mut self.start
    }

    /// Begins the stack with the kernel's own frames, and returns their number. `context` is the
    /// running program's.
    #[inline(always)]
    pub(crate) fn take_kernel_frames(&mut self, context: *mut c_void) -> u64 {
        let (frames, size) = (self.walk.frames.as_mut_ptr().cast(), MAX_KERNEL_FRAMES as u32 * 8);
        // SAFETY: `frames` has room for `size` bytes, and the verifier checks the context.
        unsafe { bpf_get_stack(context, frames, size, 0) }.max(0) as u64 / 8
    }

    /// Walks from the start, leaving the first `kept` frames as they are.
    #[inline(always)]
    pub(crate) fn run(&mut self, Trace { id, state }: Trace, kept: u64) -> Outcome {
        // Userspace writes the salt, the table, and then which code the table shows. Reading them in
        // the opposite order never pairs a value with an older one that it relies on.
        (self.thread.new_code_start, self.thread.new_code_length) = state.new_code.range();
        (self.thread.trace, self.thread.code_ranges) = (id, state.code_ranges.get());
        self.walk.begin(&self.start, kept, state.salt.get());
        if self.thread.python().is_some() {
            walk_python_frames(self);
        }
        walk_native_frames(self);
        self.thread.stack.end_walk();
        self.walk.outcome()
    }

    /// Ends a walk that has not left the kernel's frames.
    #[inline(always)]
    pub(crate) fn give_up(&mut self, kept: u64) {
        self.walk.give_up(kept);
    }

    #[inline(always)]
    fn repeat(&mut self, times: u32, callback: extern "C" fn(u64, &mut &mut Self) -> u64) {
        // The helper wants a pointer into the stack, and so gets a pointer to the pointer.
        let mut walker = self;
        // SAFETY: the callback's signature is the helper's, and its context outlives the call.
        unsafe { bpf_loop(times, callback as *mut c_void, (&raw mut walker).cast(), 0) };
    }

    /// The hash of the frames just walked, which userspace is sure to know from then on.
    #[inline(always)]
    pub(crate) fn identify(&mut self, trace: Trace) -> StackHash {
        self.walk.event.hash = StackHash((self.walk.event.outcome + 1) ^ self.walk.salt() << 3);
        self.repeat(self.walk.depth() as u32, hash_callback);
        let key = StackKey { trace: trace.id, stack: self.walk.event.hash };
        if let Some(met) = find(&STACKS, &key) {
            // Other CPUs read this cache line, so it is written only when it must be.
            if let Some(now) = clock().map(|it| it.second().into()).filter(|&now| now != met.get())
            {
                met.set(now);
            }
            return key.stack;
        }
        let is_greedy = trace.state.stacks.get() >= u64::from(MAX_STACKS) / 4 * 3;
        let share = if is_greedy { Share::Greedy } else { Share::Ordinary };
        if !ring::admits(trace, share) || !self.send(trace, Kind::STACK) {
            trace.state.losses.stacks.add(1);
            return StackHash::LOST;
        }
        // With no room in the map, the stack is merely reported again next time.
        if !is_greedy && STACKS.insert(&key, &Shared::new(0), BPF_NOEXIST.into()).is_ok() {
            trace.state.stacks.add(1);
        }
        key.stack
    }

    /// Gives a snapshot its hash, and sends any Python frames ahead, since those do not lie on the stack.
    #[inline(always)]
    pub(super) fn begin_snapshot(&mut self, trace: Trace, hash: StackHash) -> Option<()> {
        self.walk.event.hash = hash;
        if self.thread.python().is_none() {
            return Some(());
        }
        // The walk has replaced the marks that it has passed, so it is begun again.
        self.walk.begin(&self.start, 0, 0);
        walk_python_frames(self);
        self.thread.stack.end_walk();
        self.send(trace, Kind::PYTHON_FRAMES).then_some(())
    }

    /// The hash that the stack has been given.
    #[inline(always)]
    pub(super) fn hash(&self) -> StackHash {
        self.walk.event.hash
    }

    /// Returns whether the ring had room for the frames.
    #[inline(always)]
    fn send(&mut self, trace: Trace, kind: Kind) -> bool {
        self.walk.event.header = trace.header(kind);
        let size = size_of::<Stack>() as u64 + self.walk.depth().min(CAPACITY as u64) * 8;
        // A runtime may drop a function at any moment, so userspace must name its frames at once.
        let is_urgent = self.thread.python().is_some() || self.thread.hotspot().is_some();
        let flags = if is_urgent { ring::WAKE_NOW } else { ring::wake_in_time(size as usize) };
        let event = (&raw mut self.walk.event).cast();
        // SAFETY: the frames follow the event in memory, and `size` stays within them.
        unsafe { bpf_ringbuf_output(context_pointer(&EVENTS), event, size, flags) == 0 }
    }
}

// The next two are global functions, which the verifier checks once, knowing nothing of their caller. It would
// otherwise go through a walk again for each path that leads there, and take twice as long to load a program.
// It must be shown that the pointer is not null, and wants a number returned.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_python_frames(walker: *mut StackWalker) -> u64 {
    // SAFETY: each caller passes its own mutable reference.
    let Some(walker) = (unsafe { walker.as_mut() }) else { return 0 };
    walker.walk.begin_python(field!(Task::current().0, task_thread_pointer));
    walker.repeat(python::MAX_STEPS as u32, python_callback);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_native_frames(walker: *mut StackWalker) -> u64 {
    // SAFETY: each caller passes its own mutable reference.
    let Some(walker) = (unsafe { walker.as_mut() }) else { return 0 };
    walker.repeat(MAX_STEPS as u32, step_callback);
    0
}

extern "C" fn python_callback(_: u64, walker: &mut &mut StackWalker) -> u64 {
    let StackWalker { thread, walk, .. } = &mut **walker;
    u64::from(!walk.advance_python(thread))
}

extern "C" fn step_callback(_: u64, walker: &mut &mut StackWalker) -> u64 {
    let StackWalker { thread, walk, .. } = &mut **walker;
    u64::from(!walk.advance(thread))
}

extern "C" fn hash_callback(index: u64, walker: &mut &mut StackWalker) -> u64 {
    let walk = &mut walker.walk;
    let Some(frame) = walk.frames.get(index as usize) else {
        return 1;
    };
    // A mark that the walk has not passed still holds an address on the stack, which tells nothing.
    let word = if frame.module() == ModuleId::PYTHON_MARK { 1 } else { frame.0 };
    let mixed = (walk.event.hash.0 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    walk.event.hash = StackHash(mixed ^ mixed >> 29);
    0
}
