//! Decides what a gate must do for each of an allocator's entry points.

use memtrace_common::probe::Role;
use memtrace_gate::x86_64::{GatePlan, GatedFunction, Operation, Prologue};

use super::catalog::Signature;
use super::recognize::AllocatorFunction;
use crate::arch::body::{Body, Explorer};
use crate::elf::Elf;

/// Why a file's code cannot take a gate. Two of the reasons name the function that is at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GateObstacle {
    #[error("it has no allocator")]
    NoAllocator,
    #[error("its allocator is not one that memtrace knows")]
    UnknownAllocator,
    #[error("there is no safe way to sample its {0}")]
    MayThrow(&'static str),
    #[error("its {0} has no instruction that can safely be replaced")]
    NoPatchSite(&'static str),
}

/// `allocates` tells whether an address is the entry of a function that allocates.
pub(super) fn plan_gate(
    elf: &Elf<'_>,
    explorer: &Explorer<'_>,
    entries: &[(u64, &AllocatorFunction, Body)],
    allocates: impl Fn(&u64) -> bool,
) -> Result<GatePlan, GateObstacle> {
    let (mut plan, mut pads) = (GatePlan::default(), Vec::new());
    for &(address, &AllocatorFunction { signature, name, substitute }, ref body) in entries {
        let Signature { role, pointer, size, count, may_throw, is_aligned } = signature;
        let jumps_to_another = role != Role::FREE
            && body.jump_targets.iter().any(|to| *to != address && allocates(to));
        let calls_another = body.call_targets.iter().any(&allocates);
        let operation = match (role, substitute) {
            (Role::FREE, _) => Operation::Free,
            // These only pass the request on, perhaps to another library, and are counted there.
            _ if signature.is_reallocarray() && (jumps_to_another || body.escapes) => continue,
            (_, None) if may_throw && (jumps_to_another || calls_another) => continue,
            (_, Some(substitute)) if may_throw && !jumps_to_another => {
                Operation::New { substitute, is_aligned }
            }
            _ if may_throw => return Err(GateObstacle::MayThrow(name)),
            (Role::ALLOCATE_INTO, _) => Operation::AllocateInto,
            (Role::DUPLICATE, _) => Operation::Duplicate,
            (Role::RESIZE_IN_PLACE, _) => Operation::ResizeInPlace,
            _ if pointer.is_some() => Operation::Resize,
            _ => Operation::Allocate,
        };
        let arguments = [pointer, size, count, is_aligned.then_some(1)]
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
        .ok_or(GateObstacle::NoPatchSite(name))?;
        let count = count.filter(|_| role != Role::RESIZE_IN_PLACE);
        plan.functions.push(GatedFunction {
            prologue,
            operation,
            size: size.unwrap_or(0),
            count,
            jumps_to_another,
        });
        if role != Role::FREE {
            plan.allocator_code.extend(body.parts.iter().cloned());
        }
    }
    plan.allocator_code.sort_unstable_by_key(|code| code.start);
    plan.allocator_code.dedup();
    Ok(plan)
}
