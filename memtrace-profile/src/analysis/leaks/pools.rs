//! Recognizes a stack that refills a pool. A pool hands out its memory without calling the allocator, so
//! memtrace sees only the call that happened to find it empty.

use serde::Serialize;

use crate::profile::Frame;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pool {
    pub kind: &'static str,
    /// The program's own name for the pool that has grown most, if that can be read.
    pub name: Option<String>,
}

pub(super) const HOTSPOT: &str = "HotSpot's arenas";

/// Each kind of pool, with how the names of the functions begin that refill it.
const POOLS: [(&str, &[&str]); 6] = [
    (
        "Netty's pool of buffers",
        &["io.netty.buffer.PoolArena", "io.netty.buffer.AdaptivePoolingAllocator"],
    ),
    (
        "PostgreSQL's memory contexts",
        &[
            "AllocSet",
            "GenerationAlloc",
            "SlabAlloc",
            "BumpAlloc",
            "MemoryContextAlloc",
            "MemoryContextStrdup",
            "palloc",
            "repalloc",
        ],
    ),
    ("nginx's pools", &["ngx_palloc", "ngx_pnalloc", "ngx_pcalloc", "ngx_memalign"]),
    (
        "APR's pools",
        &["apr_palloc", "apr_pcalloc", "apr_allocator_alloc", "apr_pool_create", "apr_pvsprintf"],
    ),
    (
        "protobuf's arenas",
        &[
            "google::protobuf::internal::SerialArena::",
            "google::protobuf::internal::ThreadSafeArena::",
            "google::protobuf::internal::ArenaImpl::",
            "google::protobuf::Arena::Allocate",
        ],
    ),
    (HOTSPOT, &["Arena::grow", "Arena::Arena", "Chunk::operator new", "ChunkPool::allocate"]),
];

/// A refill lies within this many frames of the allocator. Further out, a pool's function has called back.
const MAX_DEPTH: usize = 16;

/// `frames` are outermost first.
pub(super) fn refilled_by(frames: &[Frame]) -> Option<Pool> {
    let mut names =
        frames.iter().rev().take(MAX_DEPTH).filter_map(|frame| frame.function.as_deref());
    names.find_map(|name| {
        let (kind, _) =
            POOLS.iter().find(|(_, starts)| starts.iter().any(|start| name.starts_with(start)))?;
        Some(Pool { kind, name: None })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(stack: &str) -> Option<&'static str> {
        let frame = |name: &str| Frame { function: Some(name.to_owned()), ..Frame::default() };
        Some(refilled_by(&stack.split(';').map(frame).collect::<Vec<_>>())?.kind)
    }

    #[test]
    fn a_refill_is_known_by_a_function_near_the_allocator() {
        assert_eq!(kind("ngx_event_accept;ngx_create_pool;ngx_memalign"), Some("nginx's pools"));
        assert_eq!(kind("Compile::Compile;Arena::grow;os::malloc"), Some(HOTSPOT));
        assert_eq!(kind("main;remember;xmalloc"), None);
        assert_eq!(kind(&format!("apr_pool_create{}", ";callback".repeat(MAX_DEPTH))), None);
    }
}
