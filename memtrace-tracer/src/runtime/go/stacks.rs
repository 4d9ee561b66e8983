//! Turns a stack of Go's heap profile into one like those that memtrace walks.

use memtrace_binary::{GoCall, GoNames};
use memtrace_common::address::{Address, Bias, ElfAddress};
use memtrace_common::memory::Outcome;

/// Every goroutine's stack ends in this function, which Go's own profiles leave out.
const GOROUTINE_EXIT: &str = "runtime.goexit";
/// The runtime cuts a stack at 32 frames, or from 1.23 on at 128.
const LEAST_CUT_DEPTH: usize = 32;

/// One address for each frame on the machine's stack, from the `return_addresses` of a bucket. These have
/// one for each inlined function too, which naming brings back.
pub(crate) fn physical_frames(
    return_addresses: &[u64],
    names: &GoNames,
    bias: Bias,
) -> (Vec<Address>, Outcome) {
    let look_up = |address: &u64| {
        let address = address.wrapping_sub(1);
        (Address(address), names.calls_at(ElfAddress(address.wrapping_sub(bias.0))))
    };
    let mut frames: Vec<(Address, Vec<GoCall>)> = return_addresses.iter().map(look_up).collect();
    let is_whole = frames.pop_if(|(_, calls)| name_of(calls) == GOROUTINE_EXIT).is_some()
        || frames.len() < LEAST_CUT_DEPTH;
    // As in Go's own profiles, a stack begins at whoever has asked the runtime for memory.
    let asker = frames.iter().position(|(_, calls)| !is_runtimes(name_of(calls))).unwrap_or(0);
    let (mut rest, mut physical) = (frames.into_iter().skip(asker).peekable(), Vec::new());
    while let Some((address, calls)) = rest.next() {
        physical.push(address);
        for caller in calls.iter().skip(1) {
            rest.next_if(|(next, _)| *next == bias.apply(caller.address));
        }
    }
    (physical, if is_whole { Outcome::Complete } else { Outcome::TooDeep })
}

fn name_of(calls: &[GoCall]) -> &str {
    calls.first().map_or("", |call| &call.function.name)
}

fn is_runtimes(function: &str) -> bool {
    function.starts_with("runtime.") || function.starts_with("internal/runtime/")
}
