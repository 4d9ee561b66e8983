//! The inputs that wait for one trace, and how much memory they take.

use std::collections::VecDeque;

use crate::kernel::TraceEvent;
use crate::trace::Input;

/// Inputs that can wait are handed over early once they come to this many bytes.
const WORTH_A_VISIT: usize = 64 << 10;

/// Inputs in order, and their size.
#[derive(Default)]
pub(super) struct Batch {
    inputs: VecDeque<Input>,
    bytes: usize,
}

impl Iterator for Batch {
    type Item = Input;

    fn next(&mut self) -> Option<Input> {
        self.inputs.pop_front().inspect(|input| self.bytes -= size_of_input(input))
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    waiting: Batch,
    is_urgent: bool,
    /// This input goes before all others, since calls go unseen until it has been handled.
    has_link_thread_exited: bool,
    /// The size of the batch that a worker has.
    bytes_away: usize,
}

impl Inbox {
    pub(super) fn push(&mut self, input: Input) {
        self.is_urgent |= !can_wait(&input) || self.waiting.bytes > WORTH_A_VISIT;
        if matches!(input, Input::LinkThreadExited) {
            self.has_link_thread_exited = true;
        } else {
            self.waiting.bytes += size_of_input(&input);
            self.waiting.inputs.push_back(input);
        }
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    pub(super) fn bytes(&self) -> usize {
        self.waiting.bytes + self.bytes_away
    }

    pub(super) fn take(&mut self) -> Batch {
        if std::mem::take(&mut self.has_link_thread_exited) {
            self.waiting.bytes += size_of_input(&Input::LinkThreadExited);
            self.waiting.inputs.push_front(Input::LinkThreadExited);
        }
        (self.is_urgent, self.bytes_away) = (false, self.waiting.bytes);
        std::mem::take(&mut self.waiting)
    }

    /// Takes back what a worker has left of the last batch, which comes before all that arrived since.
    pub(super) fn put_back(&mut self, mut unread: Batch) {
        self.bytes_away = 0;
        if !unread.inputs.is_empty() {
            unread.inputs.append(&mut self.waiting.inputs);
            unread.bytes += self.waiting.bytes;
            (self.waiting, self.is_urgent) = (unread, true);
        }
    }
}

/// Whether an input can wait for the next one that cannot. A process may make many thousands of stacks and
/// mapping calls a second, and only the next turn needs them.
fn can_wait(input: &Input) -> bool {
    match input {
        // A runtime may drop a function at any moment, and its name with it.
        Input::Event(TraceEvent::Stack(_, stack)) => {
            !stack.frames.iter().any(|it| it.module().is_python() || it.module().is_hotspot())
        }
        Input::Event(TraceEvent::MappingCall(_) | TraceEvent::Spilled(..))
        | Input::AllocatorStacks(_) => true,
        Input::Turn(_, gathering) => gathering.is_deferred,
        _ => false,
    }
}

fn size_of_input(input: &Input) -> usize {
    size_of::<Input>()
        + match input {
            Input::Event(TraceEvent::Stack(_, stack) | TraceEvent::PythonFrames(_, stack)) => {
                size_of_val(&stack.frames[..])
            }
            Input::Event(TraceEvent::Snapshot(_, bytes)) => bytes.len(),
            Input::Event(TraceEvent::Code { mapping, .. }) => mapping.path.as_os_str().len(),
            Input::Turn(_, gathering) => size_of_val(&gathering.changes[..]),
            _ => 0,
        }
}
