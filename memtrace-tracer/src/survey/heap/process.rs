//! A running process as the target of a scan.

use std::cell::RefCell;
use std::io;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use memtrace_binary::{DebugSearch, Variables};

use super::failure::Result;
use super::pulse::Pulse;
use super::scan::Target;
use super::terrain::Terrain;
use super::terrain::modules::Modules;
use crate::model::Mapping;
use crate::survey::fuel::Fuel;
use crate::survey::group::anonymous_bytes;
use crate::survey::images::{Image, Outlines};
use crate::survey::inventory::Inventory;
use crate::survey::lister::{Found, Lister};
use crate::survey::pages::Pages;
use crate::survey::process::{self, Request};
use crate::target::{MemoryMounts, Process, Region, Thread, epoll_data};

pub(super) struct LiveTarget<'a> {
    process: &'a Process,
    request: Request<'a>,
    search: DebugSearch,
    outlines: RefCell<Outlines>,
    /// What the first survey has found.
    inventory: RefCell<Option<Inventory>>,
}

impl<'a> LiveTarget<'a> {
    pub(super) fn new(process: &'a Process, request: Request<'a>, search: DebugSearch) -> Self {
        Self {
            process,
            request,
            search,
            outlines: RefCell::default(),
            inventory: RefCell::default(),
        }
    }

    pub(super) fn into_inventory(self) -> Option<Inventory> {
        self.inventory.into_inner()
    }
}

/// Has `survey` list the blocks for `visit`. Returns what that gives, and all that it has found beside blocks.
pub(super) fn with_lister<T>(
    pulse: &Pulse<'_>,
    visit: &mut dyn FnMut(Range<u64>),
    survey: impl FnOnce(Lister<'_>) -> T,
) -> Result<(T, Vec<Found>)> {
    const MAX_OTHERS: usize = 1 << 17;
    let (visit, others) = (RefCell::new(visit), RefCell::new(Vec::new()));
    let outcome = survey(Lister::new(&|found| match found {
        Found::Block(block) => {
            let progress = pulse.advance(block.end - block.start);
            visit.borrow_mut()(block);
            if progress.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        }
        // A heap that is damaged in so many places fails its census, and so is a root as a whole.
        _ if others.borrow().len() >= MAX_OTHERS => ControlFlow::Break(()),
        Found::Unparsed(_) | Found::Bookkeeping(_) | Found::Cache(_) => {
            others.borrow_mut().push(found);
            ControlFlow::Continue(())
        }
    }));
    pulse.advance(0)?;
    Ok((outcome, others.into_inner()))
}

impl Target for LiveTarget<'_> {
    fn list(&self, pulse: &Pulse<'_>, visit: &mut dyn FnMut(Range<u64>)) -> Result<Terrain> {
        let process = self.process;
        // A survey makes do without the memory, but a scan cannot.
        self.pages()?;
        pulse.begin("Listing the blocks", anonymous_bytes(process).unwrap_or(0))?;
        let (surveyed, found) = with_lister(pulse, visit, |lister| {
            let outlines = &mut self.outlines.borrow_mut();
            process::survey_with(process, self.request, outlines, Some(lister), |layout| {
                let (modules, mounts) = (Modules::of(layout.images), MemoryMounts::of(process));
                let is_shared_memory = |region: &Region| mounts.has_device(region.device);
                Terrain::new(&layout, modules, Thread::all_of(process), is_shared_memory)
            })
        })?;
        let (inventory, mut terrain) = surveyed?;
        terrain.add_found(found);
        terrain.add_epoll_data(epoll_data(process));
        self.inventory.borrow_mut().get_or_insert(inventory);
        Ok(terrain)
    }

    fn pages(&self) -> io::Result<Pages> {
        let resident = self.process.status()?.bytes("VmRSS").unwrap_or(0);
        Pages::open(self.process, Fuel::for_resident(resident))
    }

    fn variables(&self, image: &Image) -> Variables {
        image.all_variables(self.process, &self.search).unwrap_or_default()
    }

    fn word_in_file(&self, mapping: &Mapping, address: u64) -> Option<u64> {
        let (file, mut word) =
            (self.process.open_mapped(mapping, &self.process.root().ok()?).ok()?, [0; 8]);
        file.read_exact_at(&mut word, mapping.offset.0 + (address - mapping.range.start.0)).ok()?;
        Some(u64::from_ne_bytes(word))
    }

    fn pause(&self, time: Duration) {
        std::thread::sleep(time);
    }
}
