//! Walks the current thread's user stack, and tells userspace about each stack once.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::cty::c_void;
use aya_ebpf::helpers::generated::{bpf_loop, bpf_ringbuf_output};
use memtrace_common::event::{Header, Kind, Stack};
use memtrace_common::ledger::{StackHash, StackKey, Tally, TraceId};
use memtrace_common::table::{PageId, lookup};
use memtrace_common::trace::MAX_STACKS;
use memtrace_common::unwind::{
    CodeRange, Frame, MAX_FRAMES, MAX_KERNEL_FRAMES, Memory, ModuleId, Outcome, Registers, Rule,
};

use crate::maps::{EVENTS, PAGES, STACKS, Trace, WALKERS, find, ring_has_room};
use crate::task::{Task, field, read_user};
use crate::{context_pointer, recent};

const CAPACITY: usize = MAX_KERNEL_FRAMES + MAX_FRAMES;

/// The current thread's stack, as it would be without return probes.
#[repr(C)]
pub(crate) struct UserStack {
    /// Innermost first.
    pub(crate) return_probes: [ReturnProbe; 3],
}

#[repr(C)]
pub(crate) struct ReturnProbe {
    /// Where the kernel has replaced a return address; 0 for nowhere.
    pub(crate) slot: u64,
    pub(crate) original: u64,
}

impl UserStack {
    #[inline(always)]
    pub(crate) fn assume_intact(&mut self) {
        for probe in &mut self.return_probes {
            probe.slot = 0;
        }
    }

    #[inline(always)]
    pub(crate) fn find_return_probes(&mut self) {
        let mut instance: u64 = field!(Task::current().0, task_utask, utask_returns);
        self.assume_intact();
        for probe in &mut self.return_probes {
            if instance == 0 {
                break;
            }
            probe.slot = field!(instance, return_slot);
            probe.original = field!(instance, return_address);
            instance = field!(instance, return_next);
        }
    }

    /// The return address at `slot`, even if a return probe, perhaps another tracer's, has replaced it.
    #[inline(always)]
    pub(crate) fn caller_at(&mut self, slot: u64) -> Option<u64> {
        self.find_return_probes();
        self.read_return_address(slot)
    }
}

impl Memory for UserStack {
    #[inline(always)]
    fn read(&self, address: u64) -> Option<u64> {
        read_user(address)
    }

    #[inline(always)]
    fn read_return_address(&self, address: u64) -> Option<u64> {
        match self.return_probes.iter().find(|probe| probe.slot == address) {
            Some(probe) => Some(probe.original),
            None => read_user(address),
        }
    }
}

/// A walk's state, ending in the event that reports it.
#[repr(C)]
pub(crate) struct Walk {
    pub(crate) stack: UserStack,
    pub(crate) start: Registers,
    registers: Registers,
    trace: u64,
    /// What tells this stack from an earlier one with the same frames.
    salt: u64,
    code_ranges: u64,
    new_code_start: u64,
    new_code_length: u64,
    depth: u64,
    event: Stack,
    pub(crate) frames: [Frame; CAPACITY],
}

impl Walk {
    /// Walks from `self.start`, leaving the first `kept` frames as they are.
    #[inline(always)]
    pub(crate) fn run(&mut self, Trace { id, state }: Trace, kept: u64) -> Outcome {
        (self.trace, self.salt) = (id, 0);
        self.registers = self.start;
        self.depth = kept;
        self.event.outcome = Outcome::TooDeep as u64;
        // Userspace writes the ranges before it says what they reflect, so this reads them after.
        let is_current = state.code_known.get() == state.code_mapped.get();
        self.code_ranges = state.code_ranges.get();
        self.new_code_start = state.new_code_start.get();
        self.new_code_length =
            if is_current { 0 } else { state.new_code_end.get().wrapping_sub(self.new_code_start) };
        self.repeat(MAX_FRAMES as u32, step_callback);
        Outcome::from_code(self.event.outcome)
    }

    /// Ends a walk that has not left the kernel's frames.
    #[inline(always)]
    pub(crate) fn give_up(&mut self, kept: u64) {
        (self.depth, self.salt) = (kept, 0);
        self.event.outcome = Outcome::Unreadable as u64;
    }

    #[inline(always)]
    fn repeat(&mut self, times: u32, callback: extern "C" fn(u64, &mut &mut Self) -> u64) {
        // The helper wants a pointer into the stack, and so gets a pointer to the pointer.
        let mut walk = self;
        // SAFETY: the callback's signature is the helper's, and its context outlives the call.
        unsafe { bpf_loop(times, callback as *mut c_void, (&raw mut walk).cast(), 0) };
    }

    #[inline(always)]
    fn step(&mut self) -> Result<(), Outcome> {
        let pc = self.registers.pc;
        let (frame, rule) = locate(self.code_ranges, pc);
        // A runtime's code stays where it is, however much more of it is mapped.
        let is_runtimes = frame.module() == ModuleId::RUNTIME;
        if !is_runtimes && pc.wrapping_sub(self.new_code_start) < self.new_code_length {
            return Err(Outcome::NewCode);
        }
        let place = self.frames.get_mut(self.depth as usize).ok_or(Outcome::TooDeep)?;
        *place = frame;
        self.depth += 1;
        if is_runtimes {
            let walker = find(&WALKERS, &self.trace).ok_or(Outcome::NoRule)?;
            return walker.step(&mut self.registers, &self.stack, place, &mut self.salt);
        }
        self.registers.step(Rule::from_bits(rule), &self.stack)
    }

    /// The hash of the frames just walked, which userspace is sure to know from then on.
    #[inline(always)]
    pub(crate) fn identify(&mut self, trace: Trace) -> StackHash {
        self.event.hash = StackHash((self.event.outcome + 1) ^ self.salt << 3);
        self.repeat(self.depth as u32, hash_callback);
        let key = StackKey { trace: trace.id, stack: self.event.hash };
        if find(&STACKS, &key).is_some() {
            return key.stack;
        }
        self.event.header = Header { kind: Kind::STACK, trace: trace.id as TraceId };
        let size = size_of::<Stack>() as u64 + self.depth.min(CAPACITY as u64) * 8;
        let event = (&raw mut self.event).cast();
        // SAFETY: the frames follow the event in memory, and `size` stays within them.
        let send = || unsafe { bpf_ringbuf_output(context_pointer(&EVENTS), event, size, 0) };
        let is_greedy = trace.state.stacks.get() >= u64::from(MAX_STACKS) / 4 * 3;
        if !ring_has_room(is_greedy) || send() != 0 {
            trace.state.losses.stacks.add(1);
            return StackHash::LOST;
        }
        // With no room in the map, the stack is merely reported again next time.
        if !is_greedy && STACKS.insert(key, Tally::default(), BPF_NOEXIST.into()).is_ok() {
            trace.state.stacks.add(1);
        }
        key.stack
    }
}

/// The frame at an address, and the bits of its rule.
#[inline(always)]
fn locate(code_ranges: u64, pc: u64) -> (Frame, u64) {
    let key = recent::Key::new(code_ranges, pc);
    if let Some(found) = key.recall() {
        return found;
    }
    let frame = code_range(code_ranges, pc).frame(pc);
    let rule = match frame.module() {
        ModuleId::NONE | ModuleId::RUNTIME => None,
        ModuleId(table) => search(table.into(), frame.address()),
    };
    (frame, rule.inspect(|&rule| key.remember(frame, rule)).unwrap_or(0))
}

#[inline(always)]
fn search(root: PageId, key: u64) -> Option<u64> {
    lookup(root, key, |page| find(&PAGES, &page))
}

#[inline(always)]
pub(crate) fn code_range(root: u64, pc: u64) -> CodeRange {
    search(root as PageId, pc).map_or(CodeRange::NONE, CodeRange)
}

extern "C" fn step_callback(_: u64, walk: &mut &mut Walk) -> u64 {
    let Err(outcome) = walk.step() else {
        return 0;
    };
    walk.event.outcome = outcome as u64;
    1
}

extern "C" fn hash_callback(index: u64, walk: &mut &mut Walk) -> u64 {
    let Some(frame) = walk.frames.get(index as usize) else {
        return 1;
    };
    let mixed = (walk.event.hash.0 ^ frame.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    walk.event.hash = StackHash(mixed ^ mixed >> 29);
    0
}
