//! Decides what a gate must do for each of an allocator's entry points.

use memtrace_common::probe::Role;
use memtrace_gate::{GatePlan, GatedFunction, Operation, Prologue};

use super::entry::Entry;
use super::recognize::AllocatorFunction;
use super::signature::Signature;
use crate::code::body::Explorer;
use crate::elf::Elf;

/// Why a file's code cannot take a gate. Two of the reasons name the function that is at fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GateObstacle {
    #[error("it has no allocator")]
    NoAllocator,
    #[error("its allocator is not one that memtrace knows")]
    UnknownAllocator,
    #[error("there is no safe way to sample its {0}")]
    MayThrow(String),
    #[error("its {0} has no instruction that can safely be replaced")]
    NoPatchSite(String),
}

/// Whether a `new` hands each request to another entry point, where the gate counts it.
fn passes_on(entry: &Entry) -> bool {
    let AllocatorFunction { signature, substitute, .. } = &entry.function;
    // A `new` with a count only checks the product, and has one call that is inlined or is not.
    let only_checks = signature.count.is_some() && entry.jumps_to_another;
    let leads_to_another = entry.jumps_to_another || entry.calls_another;
    entry.always_jumps || only_checks || substitute.is_none() && leads_to_another
}

pub(super) fn plan_gate(
    elf: &Elf<'_>,
    explorer: &Explorer<'_>,
    entries: &[Entry],
) -> Result<GatePlan, GateObstacle> {
    let (mut plan, mut pads) = (GatePlan::default(), Vec::new());
    for entry in entries {
        let &Entry { address, jumps_to_another, ref body, .. } = entry;
        let AllocatorFunction { signature, ref name, substitute } = entry.function;
        let Signature { role, pointer, size, count, may_throw, is_aligned, is_in_heap, .. } =
            signature;
        let operation = match (role, substitute) {
            (Role::FREE, _) => Operation::Free,
            _ if !role.allocates() => Operation::OnHeap(role),
            _ if may_throw && passes_on(entry) => continue,
            (_, Some(substitute)) if may_throw && !jumps_to_another => {
                Operation::New { substitute, is_aligned, is_resize: pointer.is_some() }
            }
            _ if may_throw => return Err(GateObstacle::MayThrow(name.clone())),
            (Role::ALLOCATE_INTO, _) => Operation::AllocateInto,
            (Role::DUPLICATE, _) => Operation::Duplicate,
            (Role::RESOLVE, _) => Operation::Resolve,
            (Role::RESIZE_IN_PLACE, _) => Operation::ResizeInPlace,
            _ if pointer.is_some() => Operation::Resize,
            _ => Operation::Allocate,
        };
        let arguments = [pointer, size, count, (is_aligned || is_in_heap).then_some(1)]
            .into_iter()
            .flatten()
            .max()
            .unwrap_or(0)
            + 1;
        let pad_near = |from| {
            let pad = explorer.padding_near(from).find(|pad| !pads.contains(pad))?;
            pads.push(pad);
            Some(pad)
        };
        let prologue = Prologue::choose(
            elf.bytes_from(address),
            address,
            arguments,
            &body.jump_targets,
            pad_near,
        )
        .ok_or_else(|| GateObstacle::NoPatchSite(name.clone()))?;
        let count = count.filter(|_| role != Role::RESIZE_IN_PLACE);
        plan.functions.push(GatedFunction {
            prologue,
            operation,
            size: size.unwrap_or(0),
            count,
            is_in_words: signature.is_in_words,
            is_in_heap,
            jumps_to_another,
            largest: None,
        });
        if role.allocates() {
            plan.allocator_code.extend(body.parts.iter().chain(&entry.helpers).cloned());
        }
    }
    plan.allocator_code.sort_unstable_by_key(|code| code.start);
    plan.allocator_code.dedup();
    Ok(plan)
}
