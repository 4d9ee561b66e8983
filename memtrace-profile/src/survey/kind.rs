//! The kinds of memory that a survey tells apart. Their names are part of the JSON and the stored format.

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Cgroup,
    Process,
    /// All that one allocator has taken from the kernel.
    Malloc,
    MallocInUse,
    /// What the program has freed, and the allocator has kept.
    MallocFree,
    JavaHeap,
    GoHeap,
    PythonArenas,
    ThreadStacks,
    /// Anonymous memory whose maker is known.
    Mapped,
    /// Mapped files, with the variables of programs and libraries.
    Files,
    /// Files in a tmpfs, memfds, and shared segments.
    SharedMemory,
    PageCache,
    Sockets,
    Kernel,
    #[default]
    #[serde(other)]
    Unexplained,
}

impl Kind {
    pub const ALL: [Self; 16] = [
        Self::Cgroup,
        Self::Process,
        Self::Malloc,
        Self::MallocInUse,
        Self::MallocFree,
        Self::JavaHeap,
        Self::GoHeap,
        Self::PythonArenas,
        Self::ThreadStacks,
        Self::Mapped,
        Self::Files,
        Self::SharedMemory,
        Self::PageCache,
        Self::Sockets,
        Self::Kernel,
        Self::Unexplained,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cgroup => "cgroup",
            Self::Process => "process",
            Self::Malloc => "malloc",
            Self::MallocInUse => "malloc_in_use",
            Self::MallocFree => "malloc_free",
            Self::JavaHeap => "java_heap",
            Self::GoHeap => "go_heap",
            Self::PythonArenas => "python_arenas",
            Self::ThreadStacks => "thread_stacks",
            Self::Mapped => "mapped",
            Self::Files => "files",
            Self::SharedMemory => "shared_memory",
            Self::PageCache => "page_cache",
            Self::Sockets => "sockets",
            Self::Kernel => "kernel",
            Self::Unexplained => "unexplained",
        }
    }

    /// The kind with this name. One that only a later release knows is unexplained to this one.
    pub fn named(name: &str) -> Self {
        Self::ALL.into_iter().find(|kind| kind.name() == name).unwrap_or(Self::Unexplained)
    }
}
