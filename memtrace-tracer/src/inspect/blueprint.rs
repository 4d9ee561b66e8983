//! Decides what a gate must do for each of an allocator's entry points.

use memtrace_common::probe::Role;
use memtrace_gate::{Blueprint, Function, Prologue, Purpose};

use super::allocators::Signature;
use super::elf::Elf;
use super::recognize::Entry;
use super::x86_64::body::{Body, Explorer};

/// `allocates` tells whether an address is the entry of a function that allocates.
pub(super) fn draw(
    elf: &Elf<'_>,
    explorer: &Explorer<'_>,
    entries: &[(u64, &Entry, Body)],
    allocates: impl Fn(&u64) -> bool,
) -> Result<Blueprint, String> {
    let (mut blueprint, mut pads) = (Blueprint::default(), Vec::new());
    for &(address, &Entry { signature, name, substitute }, ref body) in entries {
        let Signature { role, pointer, size, count, may_throw, is_aligned } = signature;
        let jumps_to_another = role != Role::FREE
            && body.jump_targets.iter().any(|to| *to != address && allocates(to));
        let calls_another = body.call_targets.iter().any(&allocates);
        let purpose = match (role, substitute) {
            (Role::FREE, _) => Purpose::Free,
            // These only pass the request on, perhaps to another library, and are counted there.
            _ if signature.is_reallocarray() && (jumps_to_another || body.escapes) => continue,
            (_, None) if may_throw && (jumps_to_another || calls_another) => continue,
            (_, Some(substitute)) if may_throw && !jumps_to_another => {
                Purpose::New { substitute, is_aligned }
            }
            _ if may_throw => return Err(format!("there is no safe way to sample its {name}")),
            (Role::ALLOCATE_INTO, _) => Purpose::AllocateInto,
            (Role::DUPLICATE, _) => Purpose::Duplicate,
            (Role::RESIZE_IN_PLACE, _) => Purpose::ResizeInPlace,
            _ if pointer.is_some() => Purpose::Resize,
            _ => Purpose::Allocate,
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
        .ok_or_else(|| format!("its {name} has no instruction that can safely be replaced"))?;
        let count = count.filter(|_| role != Role::RESIZE_IN_PLACE);
        blueprint.functions.push(Function {
            prologue,
            purpose,
            size: size.unwrap_or(0),
            count,
            jumps_to_another,
        });
        if role != Role::FREE {
            blueprint.allocator_code.extend(body.parts.iter().cloned());
        }
    }
    blueprint.allocator_code.sort_unstable_by_key(|code| code.start);
    blueprint.allocator_code.dedup();
    Ok(blueprint)
}
