//! Says why an allocator keeps memory that the program has freed, and how this process can get it back.

use super::{Cause, Finding, Place};
use crate::survey::{Kind, Part};
use crate::units::bytes;

/// With fewer arenas than this, their number is not the trouble.
const MANY_ARENAS: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Allocator {
    Glibc,
    Jemalloc,
    Tcmalloc,
    Other,
}

/// The program, as far as that decides how an allocator can be reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    Jvm,
    Python,
    Redis,
    Other,
}

fn cause(heap: &Part, free: &Part, allocator: Allocator) -> Cause {
    let largest = heap.arenas.iter().map(|arena| arena.free_bytes).max().unwrap_or(0);
    let all = heap.arenas.iter().map(|arena| arena.free_bytes).fold(0, u64::saturating_add);
    let is_spread = heap.count >= Some(MANY_ARENAS) && largest <= all / 2;
    match allocator {
        Allocator::Glibc if is_spread => Cause::Arenas,
        _ if free.returnable_bytes >= Some(free.bytes / 2) => Cause::PastPeak,
        _ => Cause::Holes,
    }
}

pub(super) fn advise(place: &Place<'_>) -> Finding {
    let (free, heap) = (place.part, place.heap.unwrap_or(place.part));
    let name = heap.name.trim_start_matches("malloc (").trim_end_matches(')');
    let allocator = match name {
        "glibc" => Allocator::Glibc,
        "jemalloc" => Allocator::Jemalloc,
        "tcmalloc" => Allocator::Tcmalloc,
        _ => Allocator::Other,
    };
    let process = place.process.map_or("", |process| &process.name);
    let program = match process {
        _ if place.process_has(Kind::JavaHeap) => Program::Jvm,
        _ if place.process_has(Kind::PythonArenas) => Program::Python,
        "redis-server" | "valkey-server" => Program::Redis,
        _ => Program::Other,
    };
    let (cause, returnable) = (cause(heap, free, allocator), free.returnable_bytes.unwrap_or(0));
    let why = match cause {
        Cause::Arenas => format!(
            "spread over {} arenas, which are separate heaps for different threads",
            heap.count.unwrap_or(0)
        ),
        Cause::PastPeak => "left from a time when more was in use".to_owned(),
        _ => "in holes between blocks that are still in use".to_owned(),
    };
    let text = format!(
        "This is not a leak: in {}, {name} keeps {} that the program has freed, {why}.",
        place.owner(),
        bytes(free.bytes)
    );
    let now = match release(allocator, program, &place.typed_pid()) {
        Some(action) if returnable >= free.bytes / 2 => {
            format!("To get {} back now, {action}.", bytes(returnable))
        }
        Some(_) => format!("A trim or a purge would give back only {}.", bytes(returnable)),
        None => format!("{name} has no call that gives it back."),
    };
    let remedy = format!("{now} {}", prevention(allocator, program, cause));
    Finding {
        returnable_bytes: Some(returnable),
        count: heap.count,
        ..place.finding(cause, text, remedy)
    }
}

/// How to make the allocator give back what it can.
fn release(allocator: Allocator, program: Program, pid: &str) -> Option<String> {
    Some(match (allocator, program) {
        (Allocator::Glibc, Program::Jvm) => format!(
            "run `jcmd {pid} System.trim_native_heap`, which JDK 11.0.18, 17.0.2 and later have"
        ),
        (Allocator::Glibc, Program::Python) => {
            "have it run `ctypes.CDLL(None).malloc_trim(0)`".to_owned()
        }
        (Allocator::Glibc, _) => "have the program call `malloc_trim(0)`".to_owned(),
        (Allocator::Jemalloc, Program::Redis) => "run `redis-cli MEMORY PURGE`".to_owned(),
        (Allocator::Jemalloc, _) => {
            "have the program call `mallctl(\"arena.4096.purge\", 0, 0, 0, 0)`".to_owned()
        }
        (Allocator::Tcmalloc, _) => {
            "have the program call `MallocExtension_ReleaseFreeMemory()`".to_owned()
        }
        (Allocator::Other, _) => return None,
    })
}

fn prevention(allocator: Allocator, program: Program, cause: Cause) -> &'static str {
    match (allocator, program, cause) {
        (Allocator::Jemalloc, Program::Redis, Cause::Holes) => {
            "To close the holes, run `redis-cli CONFIG SET activedefrag yes`, if its jemalloc is the one that redis ships."
        }
        (_, _, Cause::Holes) => {
            "New blocks of these sizes will fill the holes. Otherwise only a restart closes them, or keeping \
             long-lived blocks apart from short-lived ones."
        }
        (Allocator::Glibc, _, Cause::Arenas) => {
            "To keep it down, start it with MALLOC_ARENA_MAX=2."
        }
        (Allocator::Glibc, Program::Jvm, _) => {
            "To keep it down, start it with -XX:TrimNativeHeapInterval=60000."
        }
        (Allocator::Jemalloc, ..) => {
            "To keep it down, start it with MALLOC_CONF=background_thread:true,dirty_decay_ms:5000."
        }
        (Allocator::Tcmalloc, ..) => "To keep it down, start it with TCMALLOC_RELEASE_RATE=10.",
        (Allocator::Glibc | Allocator::Other, ..) => {
            "The next peak will use this memory again, so size the limit for the peak."
        }
    }
}
