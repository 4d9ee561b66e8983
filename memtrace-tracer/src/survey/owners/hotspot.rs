//! Claims a JVM's own areas: the Java heap, the code cache, class metadata and the collector's tables.

use memtrace_profile::survey::{Kind, Part};

use crate::runtime::JvmAreas;
use crate::survey::claims::{Claims, Owner};
use crate::survey::pages::Pages;
use crate::survey::pointers::claim_reached;

/// A collector's object is under 4 KiB, and its tables lie at most three objects away.
const COLLECTOR_BYTES: u64 = 4096;
const COLLECTOR_DEPTH: usize = 3;

const JAVA_HEAP: &str = "Java heap";

/// Renames the part for the shared file in which ZGC keeps the Java heap.
pub(in crate::survey) fn as_java_heap(file: Part) -> Part {
    Part { kind: Kind::JavaHeap, name: JAVA_HEAP.to_owned(), ..file }
}

fn area(name: &str) -> Owner {
    Owner::Within(Kind::Mapped, "HotSpot's other areas", name.to_owned())
}

/// Claims the areas whose bounds the JVM states.
pub(in crate::survey) fn claim_stated(areas: &JvmAreas, claims: &mut Claims<'_>) {
    claims.claim(areas.java_heap.clone(), &Owner::alone(Kind::JavaHeap, JAVA_HEAP));
    areas.code.iter().for_each(|range| claims.claim(range.clone(), &area("code cache")));
}

/// Claims the areas that are known only by pointers into them. Call this after the allocators' claims.
pub(in crate::survey) fn claim_pointed_to(
    areas: &JvmAreas,
    pages: &Pages,
    claims: &mut Claims<'_>,
) {
    let metadata = area("class metadata");
    for &address in &areas.metadata {
        if claims.unclaimed_from(address).is_some()
            && let Some(region) = claims.region_at(address)
        {
            claims.claim(region.range(), &metadata);
        }
    }
    let collector = areas.collector..areas.collector.saturating_add(COLLECTOR_BYTES);
    claim_reached(pages, claims, &[collector], COLLECTOR_DEPTH, &area("the collector's tables"));
}

/// The owner of what else the variables of `libjvm.so` lead to.
pub(in crate::survey) fn other_tables() -> Owner {
    area("other tables")
}
