//! Installs a gate, or takes over the one that is there. Every check comes before any change.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use memtrace_gate::layout::{FILE_BYTES, FILTER, TOTAL_BYTES};
use memtrace_gate::{Blueprint, Image, installer};

use super::stop::{Stopper, Threads};
use super::{Gate, holds, inject, open_memory};
use crate::process::{Mapping, Process};

/// Well within the reach of a jump from anywhere in a large library.
const REACH: u64 = 1 << 30;
/// Above any `vm.mmap_min_addr` in use.
const LOWEST_ADDRESS: u64 = 1 << 20;

/// `code` is where the library's code lies, moved by `bias`. `slack` lists executable memory that
/// nothing uses.
pub(crate) fn install(
    blueprint: &Blueprint,
    (code, bias): (&Range<u64>, u64),
    slack: &[Range<u64>],
    process: &Process,
    stopper: &Stopper,
) -> Result<Gate> {
    let build = |address: u64| {
        blueprint.build(bias, address).filter(|_| address.abs_diff(code.start) < REACH)
    };
    let (mut blank, mut known) = (None, None);
    for gate in Gate::all_in(process)? {
        match build(gate.address) {
            Some(image) if image.file == gate.contents => known = Some((gate, image)),
            // Its installer was killed before it had written all, and so before any patch.
            Some(image) if gate.contents.len() < image.file.len() => blank = Some((gate, image)),
            _ => {}
        }
    }
    if let Some((gate, image)) =
        known.take_if(|(gate, image)| gate.applied().len() == image.patches.len())
    {
        gate.claim(process)?;
        check_code(&gate.memory, &image)?;
        return Ok(gate);
    }

    check_process(process, stopper)?;
    if known.is_none() && matches!(stopper, Stopper::Seize) {
        // Another version's.
        super::remove_abandoned(process, code)?;
    }
    let (mut gate, image) = match known.or(blank) {
        Some(found) => found,
        None => map_new(build, code.start, slack, process, stopper)?,
    };
    gate.claim(process)?;
    if gate.contents != image.file {
        gate.file.write_all_at(&image.file, 0)?;
        gate.contents.clone_from(&image.file);
    } else if gate.applied().is_empty() {
        // The blocks in its set have been freed unseen since it was last used.
        gate.clear(FILTER..TOTAL_BYTES)?;
    }
    // Until it is steered, it starts exact and soon backs off.
    gate.steer(0, 128, 128)?;
    let memory = gate.memory.try_clone()?;
    stopper.run(process, Threads::All, move |_| {
        check_code(&memory, &image)?;
        image.pads.iter().try_for_each(|(address, jump)| memory.write_all_at(jump, *address))?;
        Ok(image
            .patches
            .iter()
            .try_for_each(|patch| memory.write_all_at(patch.jump(), patch.address))?)
    })?;
    Ok(gate)
}

fn check_process(process: &Process, stopper: &Stopper) -> Result<()> {
    let status = process.thread.status()?;
    if let (Stopper::Seize, Some(debugger @ 1..)) = (stopper, status.number::<u32>("TracerPid")) {
        bail!("it is being debugged, by pid {debugger}");
    }
    ensure!(!status.has_shadow_stack(), "it runs with a shadow stack");
    Ok(())
}

/// Another tool that restored its breakpoint over our jump would leave half an instruction.
fn check_code(memory: &File, image: &Image) -> Result<()> {
    for ((entry, original), patch) in image.prologues.iter().zip(&image.patches) {
        let mut patched = original.clone();
        patched[(patch.address - entry) as usize..][..patch.jump().len()]
            .copy_from_slice(patch.jump());
        if !holds(memory, *entry, original) && !holds(memory, *entry, &patched) {
            bail!(
                "its allocator's code differs from the file: another tool or another memtrace is probing it"
            );
        }
    }
    Ok(())
}

fn map_new(
    build: impl Fn(u64) -> Option<Image>,
    near: u64,
    slack: &[Range<u64>],
    process: &Process,
    stopper: &Stopper,
) -> Result<(Gate, Image)> {
    let scratch = slack.iter().find(|slack| slack.end - slack.start >= installer().len() as u64);
    let scratch = scratch.context("none of its code has room for the installer")?.start;
    // The process may map something there first, as one that is starting threads often does.
    for _ in 0..8 {
        let address = vacancy(&process.mappings()?, near)
            .context("there is no free address near its allocator")?;
        let image = build(address).context("there is no free address near its allocator")?;
        let memory = open_memory(process)?;
        check_code(&memory, &image)?;
        stopper.run(process, Threads::One, move |thread| {
            inject::map_gate(thread, &memory, scratch, address)
        })?;
        if process.mappings()?.iter().any(|mapping| {
            super::is_gate(mapping) && mapping.range == (address..address + FILE_BYTES)
        }) {
            return Ok((Gate::open(process, &(address..address + FILE_BYTES))?, image));
        }
    }
    Err(anyhow!(
        "it could not map the gate: is it out of descriptors or address space, or confined?"
    ))
}

/// The top of the nearest gap below `address` that has room, or else the top of one above. A gap's
/// bottom is where a `brk` heap grows, and the last gap is the stack's.
fn vacancy(mappings: &[Mapping], address: u64) -> Option<u64> {
    let floors =
        std::iter::once(LOWEST_ADDRESS).chain(mappings.iter().map(|mapping| mapping.range.end));
    let roomy = floors.zip(mappings).filter(|(floor, above)| {
        floor + TOTAL_BYTES <= above.range.start && above.path.as_os_str() != "[stack]"
    });
    let places = roomy.map(|(_, above)| above.range.start - TOTAL_BYTES);
    places
        .filter(|place| place.abs_diff(address) < REACH)
        .min_by_key(|&place| (place > address, place.abs_diff(address)))
}
