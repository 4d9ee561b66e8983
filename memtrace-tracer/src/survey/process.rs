//! Surveys one process: finds the owner of each of its pages, surest evidence first.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use memtrace_gate::layout;
use memtrace_profile::survey::{Kind, Part, Row};
use memtrace_profile::units;

use super::amounts;
use super::census::{Heap, Search};
use super::claims::{Claims, Owner};
use super::frames::Frames;
use super::fuel::Fuel;
use super::images::{Image, Outlines, may_be_python};
use super::inventory::Inventory;
use super::lister::Lister;
use super::owners::stacks::Stack;
use super::owners::{go, hotspot, postgres, python, stacks};
use super::pages::Pages;
use super::pointers::claim_reached;
use crate::gate::is_gate;
use crate::model::TracedMapping;
use crate::runtime::JvmAreas;
use crate::target::{MemoryMounts, Process, Region, SharedFile};

/// How much work a survey does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Depth {
    /// It finds each owner's memory, and leaves glibc's heap as one total.
    Outline,
    /// It also walks that heap, which takes time in proportion to the heap's size.
    Census,
}

/// What is asked of one survey, and what a trace of the process adds to it.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) depth: Depth,
    pub(super) mappings: &'a [TracedMapping],
    pub(super) traced_bytes: Option<u64>,
    /// With this, pages that are charged to another cgroup are left out of the process's charge.
    pub(super) frames: Option<&'a Frames>,
}

/// Whose each of a process's addresses is, as a survey has found.
pub(super) struct Layout<'a> {
    pub(super) claims: &'a Claims<'a>,
    pub(super) heaps: &'a [Heap],
    pub(super) images: &'a [Image],
    pub(super) stacks: &'a [Stack],
}

/// The owners that have been found so far.
struct Inquiry<'a> {
    process: &'a Process,
    descriptors: &'a [u64],
    lister: Option<Lister<'a>>,
    pages: &'a Pages,
    images: &'a [Image],
    traced: &'a [TracedMapping],
    claims: Claims<'a>,
    heaps: Vec<Heap>,
    notices: Vec<String>,
}

pub(super) fn survey(
    process: &Process,
    request: Request<'_>,
    outlines: &mut Outlines,
) -> io::Result<Inventory> {
    Ok(survey_with(process, request, outlines, None, |_| ())?.0)
}

/// A survey that tells `lister` of each block. It also returns what `digest` makes of the layout.
pub(super) fn survey_with<T>(
    process: &Process,
    request: Request<'_>,
    outlines: &mut Outlines,
    lister: Option<Lister<'_>>,
    digest: impl FnOnce(Layout<'_>) -> T,
) -> io::Result<(Inventory, T)> {
    let (name, regions) = (process.name()?, Region::all_of(process)?);
    let mut notices = Vec::new();
    let fuel = || Fuel::for_resident(regions.iter().map(|region| region.resident).sum());
    let pages = Pages::open(process, fuel()).or_else(|error| {
        notices.push(format!("its memory cannot be read, so most of it is unexplained: {error}"));
        Pages::unreadable()
    })?;
    let images =
        if process.is_32_bit() { Vec::new() } else { outlines.images_of(process, &regions) };
    let claims = Claims::new(&regions);
    let mut inquiry = Inquiry {
        process,
        descriptors: &process.thread_descriptors(),
        lister,
        pages: &pages,
        images: &images,
        traced: request.mappings,
        claims,
        heaps: Vec::new(),
        notices,
    };
    let (stacks, has_jvm) = inquiry.claim_all(request.depth);
    let pools = inquiry.step("its pools", |it| it.pools(request.depth));
    let Inquiry { claims, heaps, mut notices, .. } = inquiry;
    let digest =
        digest(Layout { claims: &claims, heaps: &heaps, images: &images, stacks: &stacks });

    let mounts = MemoryMounts::of(process);
    let mut files = SharedFiles::default();
    pages.fuel().refill();
    let amounts = amounts::by_owner(&claims, pages.map(), request.frames, |region| {
        match mounts.has_device(region.device) && !is_gate(&region.mapping) {
            true => (Owner::Shared(files.index_of_mapped(process, region)), true),
            false => (plain_owner(region), false),
        }
    });
    SharedFile::open_in(process)
        .into_iter()
        .for_each(|(_, file)| _ = files.index_of(file.id, || file));
    if pages.fuel().is_spent() {
        notices.push(
            "its mappings are too vast to be divided among their owners, so some are unexplained"
                .to_owned(),
        );
    }
    let hugetlb: u64 = regions.iter().map(|region| region.hugetlb).sum();
    if hugetlb > 0 {
        let bytes = units::bytes(hugetlb);
        notices.push(format!("it also maps {bytes} of hugetlbfs, which the kernel counts apart"));
    }
    // A process that is being killed loses its pages while they are counted.
    if regions.is_empty() || process.is_dying() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "it has exited"));
    }
    let root = Part { pid: Some(process.pid().0), ..Part::new(Kind::Process, name, 0) };
    let traced_bytes = request.traced_bytes;
    let stacks = (stacks.len() as u64, stacks.iter().map(|it| it.range.end - it.range.start).sum());
    let inventory = Inventory {
        root,
        amounts,
        heaps,
        files: files.list,
        stacks,
        has_jvm,
        pools,
        traced_bytes,
        notices,
    };
    Ok((inventory, digest))
}

impl<'a> Inquiry<'a> {
    /// Runs one step with a full supply of fuel, and says so if that was not enough.
    fn step<T>(&mut self, subject: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        self.pages.fuel().refill();
        let outcome = work(self);
        if self.pages.fuel().is_spent() {
            self.notices.push(format!(
                "the search for {subject} was cut short, since it took too many reads"
            ));
        }
        outcome
    }

    /// Returns the stacks, and whether the process is a JVM.
    fn claim_all(&mut self, depth: Depth) -> (Vec<Stack>, bool) {
        let (pages, images) = (self.pages, self.images);
        for image in images {
            image
                .data
                .iter()
                .for_each(|data| self.claims.claim(data.clone(), &file_owner(&image.name)));
        }
        for gate in self
            .claims
            .regions()
            .iter()
            .filter(|it| is_gate(&it.mapping) && it.mapping.offset.0 == 0)
        {
            let start = gate.range().start;
            self.claims
                .claim(start..start + layout::TOTAL_BYTES, &Owner::alone(Kind::Mapped, Part::GATE));
        }
        let jvm = self.jvm();
        jvm.iter().for_each(|(areas, _)| hotspot::claim_stated(areas, &mut self.claims));
        for (image, version) in images.iter().filter_map(|image| Some((image, image.go_version()?)))
        {
            self.step("Go's heap", |it| go::claim(pages, &mut it.claims, &image.data, version));
        }
        let stacks =
            self.step("its stacks", |it| stacks::claim(pages, &mut it.claims, it.descriptors));
        let is_thorough = depth == Depth::Census;
        self.step("its heap", |it| it.search(is_thorough).find_known(images));
        if self.claims.regions().iter().any(|region| region.swapped > 0) {
            self.notices.push(
                "some of it is in swap, which is not read, so its parts may be incomplete"
                    .to_owned(),
            );
        }
        if images.iter().any(|image| may_be_python(&image.name)) {
            self.step("Python's arenas", |it| python::claim(pages, &mut it.claims, it.lister));
        }
        self.step("its tables", |it| {
            jvm.iter()
                .for_each(|(areas, _)| hotspot::claim_pointed_to(areas, pages, &mut it.claims));
            it.search(is_thorough).find_others(images);
            it.claim_traced();
            it.claim_tables(jvm.as_ref().map(|(_, data)| *data));
        });
        (stacks, jvm.is_some())
    }

    fn search(&mut self, is_thorough: bool) -> Search<'_, 'a> {
        Search {
            pages: self.pages,
            claims: &mut self.claims,
            heaps: &mut self.heaps,
            traced: self.traced,
            is_thorough,
            descriptors: self.descriptors,
            lister: self.lister,
        }
    }

    /// The areas of the process's JVM, and the variables of its library.
    fn jvm(&mut self) -> Option<(JvmAreas, &'a [Range<u64>])> {
        let image = self.images.iter().find(|image| JvmAreas::are_in(&image.variables()))?;
        let areas = JvmAreas::read(&image.variables(), &image.reader(self.process, self.pages)?);
        let areas = areas
            .inspect_err(|error| self.notices.push(format!("its JVM cannot be read: {error}")));
        Some((areas.ok()?, &image.data))
    }

    fn claim_traced(&mut self) {
        let by_program = Owner::alone(Kind::Mapped, Part::TRACED_MAPPINGS);
        // A census has found all that is its allocator's.
        let has_no_census = |heap: &Heap| heap.census.is_none() && heap.arenas.is_none();
        let heap = self.heaps.iter().position(has_no_census).map(Owner::Heap);
        let go = self.images.iter().find_map(Image::go_version).map(|_| go::tables());
        let by_allocator = heap.or(go).unwrap_or_else(|| Owner::alone(Kind::Malloc, "malloc"));
        for TracedMapping { range, is_allocators } in self.traced {
            let owner = if *is_allocators { &by_allocator } else { &by_program };
            self.claims.claim(range.start.0..range.end.0, owner);
        }
    }

    /// Claims what the variables of the dynamic loader, of a JVM and of Go's runtime point to.
    fn claim_tables(&mut self, jvm_data: Option<&[Range<u64>]>) {
        if let Some(data) = jvm_data {
            claim_reached(self.pages, &mut self.claims, data, 2, &hotspot::other_tables());
        }
        for image in self.images.iter().filter(|image| image.go_version().is_some()) {
            claim_reached(self.pages, &mut self.claims, &image.data, 2, &go::tables());
        }
        let loader = Owner::alone(Kind::Mapped, "the dynamic loader's tables");
        let is_loader = |name: &str| name.starts_with("ld-linux") || name.starts_with("ld-2.");
        for image in self.images.iter().filter(|image| is_loader(&image.name)) {
            claim_reached(self.pages, &mut self.claims, &image.data, 1, &loader);
        }
    }

    fn pools(&self, depth: Depth) -> Vec<Row> {
        let program = self.images.iter().find(|image| image.is_program && depth == Depth::Census);
        program.map(|image| postgres::contexts(self.process, image, self.pages)).unwrap_or_default()
    }
}

fn file_owner(name: &str) -> Owner {
    Owner::Within(Kind::Files, "files", name.to_owned())
}

/// The owner of a region by what the kernel calls it.
fn plain_owner(region: &Region) -> Owner {
    let path = region.mapping.path.to_string_lossy();
    match path.strip_circumfix("[anon:", ']') {
        Some(name) => Owner::Within(Kind::Mapped, "named mappings", name.to_owned()),
        None if region.is_anonymous() && ["", "[heap]"].contains(&&*path) => {
            Owner::alone(Kind::Unexplained, "unexplained")
        }
        None => file_owner(path.rsplit('/').next().unwrap_or_default()),
    }
}

/// The files in memory that a process maps or has open, each once.
#[derive(Default)]
struct SharedFiles {
    list: Vec<SharedFile>,
    indices: HashMap<(u64, u64), usize>,
}

impl SharedFiles {
    fn index_of(&mut self, id: (u64, u64), describe: impl FnOnce() -> SharedFile) -> usize {
        *self.indices.entry(id).or_insert_with(|| {
            self.list.push(describe());
            self.list.len() - 1
        })
    }

    fn index_of_mapped(&mut self, process: &Process, region: &Region) -> usize {
        self.index_of((region.device, region.mapping.inode), || SharedFile::behind(process, region))
    }
}
