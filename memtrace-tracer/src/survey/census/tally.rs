//! The sums of a census, whatever the allocator.

use memtrace_profile::survey::{Kind, Part, Row};
use memtrace_profile::units;

/// A survey lists this many arenas, and sums up the others.
const MAX_LISTED_ARENAS: usize = 128;

#[derive(Clone, Copy, Default)]
struct Sums {
    blocks: u64,
    in_use: u64,
    /// The free bytes as the allocator counts them, and then those of them that are resident.
    free: u64,
    free_resident: u64,
    returnable: u64,
}

pub(in crate::survey) struct Census {
    arenas: Vec<Sums>,
    /// The blocks at index `n` have up to 2^n bytes.
    sizes: [Sums; 65],
    /// The resident bytes that could not be read as blocks.
    unknown: u64,
}

impl Default for Census {
    fn default() -> Self {
        Self { arenas: Vec::new(), sizes: [Sums::default(); _], unknown: 0 }
    }
}

fn positive(wrapped: u64) -> u64 {
    (wrapped as i64).max(0) as u64
}

impl Sums {
    #[inline]
    fn add(&mut self, other: Self) {
        self.blocks = self.blocks.wrapping_add(other.blocks);
        self.in_use = self.in_use.wrapping_add(other.in_use);
        self.free = self.free.saturating_add(other.free);
        self.free_resident = self.free_resident.saturating_add(other.free_resident);
        self.returnable = self.returnable.saturating_add(other.returnable);
    }

    fn row(self, name: String) -> Option<Row> {
        (positive(self.in_use) > 0 || self.free_resident > 0).then_some(Row {
            name,
            blocks: positive(self.blocks),
            in_use_bytes: positive(self.in_use),
            free_bytes: self.free_resident,
            returnable_bytes: self.returnable,
        })
    }
}

impl Census {
    #[inline]
    fn add(&mut self, arena: usize, size: Option<u64>, sums: Sums) {
        if arena >= self.arenas.len() {
            self.arenas.resize(arena + 1, Sums::default());
        }
        self.arenas[arena].add(sums);
        if let Some(size) = size {
            self.sizes[size.saturating_sub(1).bit_width() as usize].add(sums);
        }
    }

    /// Counts `blocks` of one size that are in use.
    #[inline]
    pub(super) fn add_in_use(&mut self, arena: usize, size: u64, blocks: u64) {
        let in_use = size.saturating_mul(blocks);
        self.add(arena, Some(size), Sums { blocks, in_use, ..Sums::default() });
    }

    /// Takes back one block, which may also be counted only later. So these two sums wrap around.
    pub(super) fn remove_in_use(&mut self, arena: usize, size: u64) {
        let less =
            Sums { blocks: 1_u64.wrapping_neg(), in_use: size.wrapping_neg(), ..Sums::default() };
        self.add(arena, Some(size), less);
    }

    /// Counts bytes that the allocator calls in use, though they are its own headers and no block's.
    pub(super) fn add_overhead(&mut self, arena: usize, bytes: u64) {
        self.add(arena, None, Sums { in_use: bytes, ..Sums::default() });
    }

    /// Counts `free` bytes in blocks of one size, of which some are `resident`.
    #[inline]
    pub(super) fn add_free(&mut self, arena: usize, size: u64, free: u64, resident: u64) {
        self.add(arena, Some(size), Sums { free, free_resident: resident, ..Sums::default() });
    }

    /// Notes that the allocator could give back these `bytes` of a free stretch of this size.
    pub(super) fn add_returnable(&mut self, arena: usize, size: u64, bytes: u64) {
        self.add(arena, Some(size), Sums { returnable: bytes, ..Sums::default() });
    }

    /// Notes that the allocator can give nothing back after all.
    pub(super) fn retract_returnable(&mut self) {
        self.arenas.iter_mut().chain(&mut self.sizes).for_each(|sums| sums.returnable = 0);
    }

    /// Counts `size` bytes that are cut into blocks of one `class`, of which so many are `used`.
    pub(super) fn add_slab(
        &mut self,
        arena: usize,
        size: u64,
        class: u64,
        used: u64,
        resident: u64,
    ) {
        self.add_in_use(arena, class, used);
        self.add_free(arena, class, size - used * class, resident.saturating_sub(used * class));
    }

    /// Counts a free run of whole pages, all of which the allocator could give back.
    pub(super) fn add_free_pages(&mut self, arena: usize, size: u64, resident: u64) {
        self.add_free(arena, size, size, resident);
        self.add_returnable(arena, size, resident);
    }

    pub(super) fn add_unknown(&mut self, resident: u64) {
        self.unknown = self.unknown.saturating_add(resident);
    }

    pub(super) fn arena_count(&self) -> u64 {
        self.arenas.iter().filter(|sums| sums.in_use > 0 || sums.free > 0).count() as u64
    }

    /// Divides `heap`, which has the heap's resident figures, into what is in use, free and unknown.
    pub(in crate::survey) fn divide(&self, heap: &Part) -> Vec<Part> {
        let mut all = Sums::default();
        self.arenas.iter().for_each(|&sums| all.add(sums));
        // The process ran on while it was read, so the sums may pass what the kernel counted before.
        let free = all.free_resident.min(heap.bytes);
        let unknown = self.unknown.min(heap.bytes - free);
        let in_use = heap.bytes - free - unknown;
        // The kernel counts huge pages and swap by mapping. So the first are divided in proportion, and
        // the second counts as in use, since a page in swap cannot be read.
        let mut parts = vec![
            Part {
                size_bytes: Some(positive(all.in_use)),
                count: Some(positive(all.blocks)),
                ..Part::new(Kind::MallocInUse, "in use", in_use)
            },
            Part {
                size_bytes: Some(all.free),
                returnable_bytes: Some(all.returnable.min(free)),
                ..Part::new(Kind::MallocFree, "free, but resident", free)
            },
            Part::new(Kind::Unexplained, "not readable as blocks", unknown),
        ];
        let huge_share = heap.huge_bytes as f64 / heap.bytes.max(1) as f64;
        parts.iter_mut().for_each(|it| it.huge_bytes = (it.bytes as f64 * huge_share) as u64);
        parts[0].swapped_bytes = heap.swapped_bytes;
        parts
    }

    pub(in crate::survey) fn by_arena(&self) -> Vec<Row> {
        let (listed, rest) = self.arenas.split_at(self.arenas.len().min(MAX_LISTED_ARENAS));
        let mut others = Sums::default();
        rest.iter().for_each(|&sums| others.add(sums));
        let listed = listed.iter().enumerate().map(|(index, sums)| sums.row(index.to_string()));
        listed.chain([others.row("others".to_owned())]).flatten().collect()
    }

    pub(in crate::survey) fn by_size(&self) -> Vec<Row> {
        let name =
            |power: usize| format!("up to {}", units::bytes(1 << power.min(63)).replace(".0", ""));
        self.sizes.iter().enumerate().filter_map(|(power, sums)| sums.row(name(power))).collect()
    }
}
