//! Installs a gate, or takes over the one that is there. Every check comes before any change.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use memtrace_common::address::{Address, Bias};
use memtrace_gate::GateImage;
use memtrace_gate::layout::TOTAL_BYTES;

use super::arch::{GatePlan, installer, map_gate};
use super::detach::remove_abandoned;
use super::installed::{Gate, holds, open_memory};
use crate::model::Mapping;
use crate::target::arch::has_shadow_stack;
use crate::target::stop::{Stopper, Threads};
use crate::target::{Cgroup, Process};

/// A gate this near its library is well within the reach of a jump from anywhere in a large one.
const REACH: u64 = 1 << 30;
/// This address lies above any `vm.mmap_min_addr` in use.
const LOWEST_ADDRESS: Address = Address(1 << 20);

/// Where a library lies in the process that is to get a gate.
pub(crate) struct Placement {
    pub(crate) code: Range<Address>,
    pub(crate) bias: Bias,
    /// Executable memory of the process that nothing uses, from which the installer can run.
    pub(crate) unused_text: Vec<Range<Address>>,
}

pub(crate) fn install(
    plan: &GatePlan,
    place: &Placement,
    process: &Process,
    stopper: Stopper<'_>,
) -> Result<Gate> {
    let build = |address: Address| {
        GateImage::build(plan, place.bias, address).filter(|_| is_near(address, place.code.start))
    };
    let (mut blank, mut known) = (None, None);
    for gate in Gate::all_in(process)? {
        match build(gate.range().start) {
            Some(image) if image.file == gate.contents() => known = Some((gate, image)),
            // This gate's installer was killed before it had written all, and so before any patch.
            Some(image) if gate.contents().len() < image.file.len() => blank = Some((gate, image)),
            _ => {}
        }
    }
    if let Some((gate, image)) =
        known.take_if(|(gate, image)| gate.applied().len() == image.patches.len())
    {
        gate.claim(process)?;
        check_code(gate.memory(), &image)?;
        return Ok(gate);
    }

    check_process(process, stopper)?;
    if known.is_none() && matches!(stopper, Stopper::Seize) {
        // Any patches in the library are those of another version of memtrace.
        remove_abandoned(process, &place.code)?;
    }
    let (mut gate, image) = match known.or(blank) {
        Some(found) => found,
        None => map_new(build, place, process, stopper)?,
    };
    gate.claim(process)?;
    gate.prepare(&image)?;
    let memory = gate.memory().try_clone()?;
    stopper.run(process, Threads::All, move |_| {
        check_code(&memory, &image)?;
        let pads = image.pads.iter().map(|(address, jump)| (*address, &jump[..]));
        let patches = image.patches.iter().map(|patch| (patch.address, patch.jump()));
        Ok(pads
            .chain(patches)
            .try_for_each(|(address, jump)| memory.write_all_at(jump, address.0))?)
    })?;
    Ok(gate)
}

fn is_near(a: Address, b: Address) -> bool {
    a.0.abs_diff(b.0) < REACH
}

fn check_process(process: &Process, stopper: Stopper<'_>) -> Result<()> {
    let status = process.status()?;
    if let (Stopper::Seize, Some(debugger @ 1..)) = (stopper, status.number::<u32>("TracerPid")) {
        bail!("it is being debugged, by pid {debugger}");
    }
    ensure!(!has_shadow_stack(&status), "it runs with a shadow stack");
    // A frozen thread can be stopped and pointed at the installer, but would run that only once thawed.
    ensure!(
        !Cgroup::of(process).is_frozen(process),
        "its cgroup is frozen; to get the gate, thaw it and trace it again"
    );
    Ok(())
}

/// Another tool that restored its breakpoint over our jump would leave half an instruction.
fn check_code(memory: &File, image: &GateImage) -> Result<()> {
    for ((entry, original), patch) in image.prologues.iter().zip(&image.patches) {
        let mut patched = original.clone();
        patched[(patch.address - *entry) as usize..][..patch.jump().len()]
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
    build: impl Fn(Address) -> Option<GateImage>,
    place: &Placement,
    process: &Process,
    stopper: Stopper<'_>,
) -> Result<(Gate, GateImage)> {
    let has_room = |text: &&Range<Address>| text.end - text.start >= installer().len() as u64;
    let scratch = place.unused_text.iter().find(has_room);
    let scratch = scratch.context("none of its code has room for the installer")?.start;
    // The process may map something there first, as one that is starting threads often does.
    for _ in 0..8 {
        let address = vacancy(&process.mappings()?, place.code.start);
        let (address, image) = address
            .and_then(|address| Some((address, build(address)?)))
            .context("there is no free address near its allocator")?;
        let memory = open_memory(process)?;
        check_code(&memory, &image)?;
        stopper.run(process, Threads::One, move |thread| {
            map_gate(thread, &memory, scratch, address)
        })?;
        let mut gates = Gate::all_in(process)?.into_iter();
        if let Some(gate) = gates.find(|gate| gate.range().start == address) {
            return Ok((gate, image));
        }
    }
    bail!("it could not map the gate: is it out of descriptors or address space, or confined?")
}

/// The top of the nearest gap below `address` that has room, or else the top of one above. A gap's
/// bottom is where a `brk` heap grows, and the last gap is the stack's.
fn vacancy(mappings: &[Mapping], address: Address) -> Option<Address> {
    let floors =
        std::iter::once(LOWEST_ADDRESS).chain(mappings.iter().map(|mapping| mapping.range.end));
    let roomy = floors.zip(mappings).filter(|&(floor, above)| {
        floor + TOTAL_BYTES <= above.range.start && above.path.as_os_str() != "[stack]"
    });
    let places = roomy.map(|(_, above)| Address(above.range.start.0 - TOTAL_BYTES));
    places
        .filter(|&place| is_near(place, address))
        .min_by_key(|&place| (place > address, place.0.abs_diff(address.0)))
}
