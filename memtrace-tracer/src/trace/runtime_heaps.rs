//! The heaps that a process's runtimes keep apart from `malloc`: CPython's arenas and Go's heap.

use super::arenas::Arenas;
use super::code_map::CodeMap;
use super::go_heap::GoHeap;
use crate::model::Notice;
use crate::target::Process;

pub(super) struct RuntimeHeaps {
    arenas: Option<Arenas>,
    go: Option<Result<GoHeap, Notice>>,
    turns_go_profile_on: bool,
}

impl RuntimeHeaps {
    pub(super) fn new(turns_go_profile_on: bool) -> Self {
        Self { arenas: None, go: None, turns_go_profile_on }
    }

    /// Looks among the process's libraries for the heaps that have not been found yet.
    pub(super) fn find(&mut self, code: &CodeMap, process: &Process) {
        for library in code.libraries() {
            self.arenas = self.arenas.take().or_else(|| Arenas::of(library));
            self.go =
                self.go.take().or_else(|| GoHeap::of(library, process, self.turns_go_profile_on));
        }
        self.go().inspect(|heap| heap.keep_on());
    }

    pub(super) fn arenas(&mut self) -> Option<&mut Arenas> {
        self.arenas.as_mut()
    }

    pub(super) fn go(&mut self) -> Option<&mut GoHeap> {
        self.go.as_mut()?.as_mut().ok()
    }

    /// What reports must say of Go's heap, as it stands now.
    pub(super) fn notices(&self) -> Vec<Notice> {
        self.go
            .iter()
            .flat_map(|go| {
                go.as_ref().map_or_else(|failure| vec![failure.clone()], GoHeap::notices)
            })
            .collect()
    }
}
