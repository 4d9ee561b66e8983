//! The kernel's side of tracing: the programs, their maps, and the links that attach them.

mod closer;
mod cpu;
mod events;
mod hazards;
mod layout;
mod map;
mod names;
mod news;
mod programs;
mod selftest;
mod slots;
mod sys;
mod tables;
mod uprobes;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use aya::maps::{MapData, RingBuf};
use aya_obj::generated::bpf_prog_type::{BPF_PROG_TYPE_PERF_EVENT, BPF_PROG_TYPE_TRACING};
use memtrace_common::event::RING_BYTES;
use memtrace_common::kernel::Settings;
use memtrace_common::ledger::{Block, BlockKey, ChangeKey, Clock, StackKey};
use memtrace_common::period::Tick;
use memtrace_common::sampling::Weight;
use memtrace_common::shared::Shared;
use memtrace_common::trace::Slot;
use memtrace_common::unwind::hotspot::Walker;
use memtrace_profile::time;

pub(crate) use self::closer::Links;
use self::cpu::CpuSampler;
pub(crate) use self::events::{Event, LifeEvent, RawStack, TraceEvent};
use self::layout::Layout;
use self::map::{GracePeriod, Map, SharedArray};
pub(crate) use self::names::KernelNames;
pub use self::news::News;
use self::programs::Programs;
pub(crate) use self::selftest::Costs;
pub(crate) use self::slots::Lease;
use self::slots::Slots;
use self::sys::AttachType;
pub(crate) use self::tables::{Pages, Table};
pub(crate) use self::uprobes::{LinkKind, Site, Uprobes};
use crate::options::{Options, debug_switch};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/memtrace.bpf.o");

const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
/// The table of blocks is shared by all traces, and holds at least this many.
const MIN_BLOCKS: u32 = 1 << 20;

pub(crate) struct Kernel {
    pub(crate) uprobes: Uprobes,
    pub(crate) link_kind: LinkKind,
    pub(crate) costs: Costs,
    /// Of the table of blocks.
    pub(crate) capacity: u64,
    pub(crate) has_safe_return_probes: bool,
    pub(crate) cpu_sampler: Option<CpuSampler>,
    pub(crate) slots: Arc<Slots>,
    pub(crate) pages: Rc<Pages>,
    pub(crate) processes: Map<u32, Slot>,
    pub(crate) stacks: Map<StackKey, Weight>,
    pub(crate) walkers: Map<u64, Walker>,
    blocks: Map<BlockKey, Block>,
    filter: SharedArray<Shared>,
    changes: [Map<ChangeKey, [Weight; 2]>; 2],
    more_changes: [Map<ChangeKey, [Weight; 2]>; 2],
    spilled: SharedArray<Shared>,
    clock: Clock,
    clock_map: Map<u32, Clock>,
    grace_period: GracePeriod,
    events: RingBuf<MapData>,
    log: aya_log::EbpfLogger<&'static dyn log::Log>,
    _tracepoints: Vec<OwnedFd>,
    syscall_program: OwnedFd,
    syscall_link: Weak<OwnedFd>,
    /// Programs that are loaded later still refer to these maps by descriptor.
    maps: aya::Ebpf,
}

impl Kernel {
    pub(crate) fn load(options: &Options) -> Result<Self> {
        let grace_period = GracePeriod::new().or_else(explain_refusal)?;
        let layout = Layout::read()?;
        let settings = settings(&layout)?;
        let capacity = options.max_blocks.max(MIN_BLOCKS);
        let mut ebpf = aya::EbpfLoader::new()
            .btf(None)
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .map_max_entries("BLOCKS", capacity)
            .load(OBJECT)
            .context(
                "cannot create the BPF maps. memtrace needs Linux 6.1 or later; is memory short?",
            )?;
        let programs = Programs::new(OBJECT, &ebpf)?;
        let tracepoints = [
            ("process_fork", c"sched_process_fork"),
            ("process_exec", c"sched_process_exec"),
            ("thread_exit", c"sched_process_exit"),
        ];
        let tracepoints = programs.attach_raw(&tracepoints)?;
        let syscall_program = programs.load(
            "syscall_exit",
            BPF_PROG_TYPE_TRACING,
            AttachType::BtfTracepoint,
            layout.sys_exit_type,
        )?;
        let cpu_sampler = match 1_000_000_000_u64.checked_div(options.cpu_hz.into()) {
            Some(period_ns) => {
                let program = programs.load(
                    "cpu_sample",
                    BPF_PROG_TYPE_PERF_EVENT,
                    AttachType::Unspecified,
                    0,
                )?;
                Some(CpuSampler { program, period_ns })
            }
            None => None,
        };
        let (clock, clock_map) =
            (Clock::new(time::tick_of(time::now()).0), Map::open(&ebpf, "CLOCK")?);
        clock_map.set(&0, &clock)?;

        let (mut uprobes, slots) = (Uprobes::new(programs)?, Slots::open(&ebpf)?);
        let kinds = [LinkKind::Session, LinkKind::Multi, LinkKind::Classic];
        let skipped = if debug_switch("classic-links") {
            2
        } else {
            usize::from(debug_switch("multi-links"))
        };
        let (link_kind, costs) = selftest::best_link(&mut uprobes, &slots, &kinds[skipped..])?;
        if debug_switch("empty-programs") {
            uprobes.use_empty_programs();
        }
        Ok(Self {
            uprobes,
            link_kind,
            costs,
            capacity: capacity.into(),
            has_safe_return_probes: !(debug_switch("no-return-probes")
                || layout.has_uretprobe_syscall && hazards::seccomp_filters_return_probes()),
            cpu_sampler,
            slots,
            pages: Pages::new(Map::open(&ebpf, "PAGES")?),
            processes: Map::open(&ebpf, "PROCESSES")?,
            blocks: Map::open(&ebpf, "BLOCKS")?,
            // SAFETY: that is its type.
            filter: unsafe { SharedArray::open(&ebpf, "FILTER")? },
            stacks: Map::open(&ebpf, "STACKS")?,
            walkers: Map::open(&ebpf, "WALKERS")?,
            changes: [Map::open(&ebpf, "CHANGES_0")?, Map::open(&ebpf, "CHANGES_1")?],
            more_changes: [
                Map::open(&ebpf, "MORE_CHANGES_0")?,
                Map::open(&ebpf, "MORE_CHANGES_1")?,
            ],
            // SAFETY: that is its type.
            spilled: unsafe { SharedArray::open(&ebpf, "SPILLED")? },
            clock,
            clock_map,
            grace_period,
            events: ebpf
                .take_map("EVENTS")
                .context("the BPF object has no ring buffer")?
                .try_into()?,
            log: aya_log::EbpfLogger::init(&mut ebpf)?,
            _tracepoints: tracepoints,
            syscall_program,
            syscall_link: Weak::new(),
            maps: ebpf,
        })
    }

    /// Every system call on the machine pays for this link, so it lasts only while a trace holds it.
    pub(crate) fn watch_system_calls(&mut self) -> Result<Rc<OwnedFd>> {
        if let Some(link) = self.syscall_link.upgrade() {
            return Ok(link);
        }
        let link = sys::link_tracepoint(self.syscall_program.as_fd(), None);
        let link = Rc::new(link.context("cannot attach to sys_exit")?);
        self.syscall_link = Rc::downgrade(&link);
        Ok(link)
    }

    /// This works once.
    pub(crate) fn news(&mut self) -> Result<News> {
        let ring = self.maps.take_map("NEWS").context("the news have a reader already")?;
        News::attach(ring.try_into()?, &self.uprobes.programs)
    }

    pub(crate) fn names(&self) -> Result<KernelNames> {
        KernelNames::load(&self.uprobes.programs, &self.maps)
    }

    pub(crate) fn cpu_period_ns(&self) -> u64 {
        self.cpu_sampler.as_ref().map_or(0, |sampler| sampler.period_ns)
    }

    pub(crate) fn clock(&self) -> Clock {
        self.clock
    }

    /// The tick that the programs are filling.
    pub(crate) fn tick(&self) -> Tick {
        self.clock.tick()
    }

    /// Starts filling `next`, which may be the same tick again, and visits what was gathered until
    /// now: for each key, what was allocated and what was freed.
    pub(crate) fn turn_over(
        &mut self,
        next: Tick,
        mut visit: impl FnMut(&ChangeKey, &[Weight; 2]),
    ) -> io::Result<()> {
        let filled = self.clock.side();
        self.clock = self.clock.flipped(next);
        self.clock_map.set(&0, &self.clock)?;
        self.wait_for_programs()?;
        self.log.flush();
        if self.spilled.as_slice()[filled].take() != 0 {
            self.more_changes[filled].drain(&mut visit)?;
        }
        self.changes[filled].drain(visit)
    }

    /// Drops the blocks of the traces that are not live.
    pub(crate) fn retain_blocks(&self, is_live: impl Fn(u64) -> bool) -> io::Result<()> {
        self.blocks.retain(|key, _| {
            let is_kept = is_live(key.trace);
            self.filter.as_slice()[key.filter_index() as usize].subtract((!is_kept).into());
            is_kept
        })
    }

    pub(crate) fn wait_for_programs(&self) -> io::Result<()> {
        self.grace_period.wait()
    }

    /// Readable while there are events, also while the first of them is still being written.
    pub(crate) fn events_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Every event that is ready, but no more than one ringful, however fast they come.
    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        let (mut events, mut bytes) = (Vec::new(), 0);
        while bytes < RING_BYTES
            && let Some(record) = self.events.next()
        {
            bytes += record.len();
            events.extend(Event::decode(&record));
        }
        events
    }
}

fn explain_refusal<T>(error: io::Error) -> Result<T> {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => bail!(
            "tracing needs privileges that this process lacks. Run it as root, with sudo; in a \
             container, add the capabilities BPF, PERFMON and SYS_PTRACE"
        ),
        _ => bail!(
            "this kernel cannot run BPF programs: {error}. memtrace needs Linux 6.1 or later with CONFIG_BPF_SYSCALL"
        ),
    }
}

fn settings(layout: &Layout) -> Result<Settings> {
    let namespace = fs::metadata("/proc/self/ns/pid").context("/proc is not mounted")?.ino();
    Ok(Settings {
        offsets: layout.offsets,
        pid_namespace: if namespace == INITIAL_PID_NAMESPACE { 0 } else { namespace.try_into()? },
        reads_in_interrupts: hazards::may_read_in_interrupts(&fs::read_to_string("/proc/version")?)
            .into(),
    })
}
