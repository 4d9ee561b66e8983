//! Attaches probes to a file, for one process, by whichever kind of link is asked for.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fmt;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_KPROBE;
use memtrace_binary::path_of;
use memtrace_common::address::FileOffset;
use memtrace_common::probe::{Flags, Probe, Role, Site};
use perf_event_open_sys::bindings::perf_event_attr;

use super::closer::{Closer, Links};
use super::programs::Programs;
use super::slots::TraceSlot;
use super::sys::{self, AttachType};
use crate::model::Pid;
use crate::target::perf;

const PMU_TYPE: &str = "/sys/bus/event_source/devices/uprobe/type";

/// The kinds of link, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkKind {
    /// The program decides, call by call, whether the return is probed.
    Session,
    Multi,
    /// There is one perf event for each probe. These fall silent when the thread that they name exits.
    Classic,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Session => "uprobe.session links",
            Self::Multi => "uprobe_multi links",
            Self::Classic => "classic uprobes",
        })
    }
}

fn needs_return_probe(site: &Site) -> bool {
    !matches!(site.probe.role, Role::FREE | Role::RET)
        && !site.probe.flags.contains(Flags::ENDS_AT_RET)
}

pub(super) struct Uprobes {
    programs: Arc<Programs>,
    loaded: Mutex<HashMap<AttachType, Arc<OwnedFd>>>,
    are_empty: bool,
    closer: Closer,
}

impl Uprobes {
    pub(super) fn new(programs: Arc<Programs>) -> Self {
        Self { programs, loaded: Mutex::default(), are_empty: false, closer: Closer::default() }
    }

    pub(super) fn use_empty_programs(&mut self) {
        (self.loaded, self.are_empty) = (Mutex::default(), true);
    }

    /// Attaches in the order of `sites`, but return probes first, so that no call is seen to begin
    /// whose end would be missed. They come off in the opposite order.
    pub(super) fn attach(
        &self,
        kind: LinkKind,
        file: &File,
        sites: &[Site],
        thread: Pid,
        slot: &Arc<TraceSlot>,
    ) -> Result<Links> {
        let path = CString::new(path_of(file).into_os_string().into_encoded_bytes())?;
        let with_cookie = |site: &Site| (site.offset, site.probe.cookie(slot.number()));
        let paired = || sites.iter().filter(|site| needs_return_probe(site));
        let returned = Probe::new(Role::RETURNED, Flags::empty()).cookie(slot.number());
        let returns: Vec<_> = paired().map(|site| (site.offset, returned)).collect();
        let all: Vec<_> = sites.iter().map(with_cookie).collect();
        let groups = match kind {
            LinkKind::Session => {
                let unpaired = sites.iter().filter(|site| !needs_return_probe(site));
                [
                    (AttachType::UprobeMulti, false, unpaired.map(with_cookie).collect()),
                    (AttachType::UprobeSession, false, paired().map(with_cookie).collect()),
                ]
            }
            LinkKind::Multi => {
                [(AttachType::UprobeMulti, true, returns), (AttachType::UprobeMulti, false, all)]
            }
            LinkKind::Classic => {
                [(AttachType::Unspecified, true, returns), (AttachType::Unspecified, false, all)]
            }
        };

        let mut links = self.closer.links(slot);
        for (attach_type, on_return, probes) in
            groups.into_iter().filter(|group| !group.2.is_empty())
        {
            let program = self.program(attach_type)?;
            let program = program.as_fd();
            if kind == LinkKind::Classic {
                for probe in probes {
                    links.add(link_classic(program, &path, probe, on_return, thread)?, on_return);
                }
            } else {
                let link =
                    sys::link_uprobes(program, attach_type, &path, &probes, on_return, thread)?;
                links.add(link, on_return || attach_type == AttachType::UprobeSession);
            }
        }
        Ok(links)
    }

    /// The kernel ties a program to one attach type, so each is loaded when first needed.
    fn program(&self, attach_type: AttachType) -> Result<Arc<OwnedFd>> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = loaded.get(&attach_type) {
            return Ok(Arc::clone(program));
        }
        let name = if attach_type == AttachType::UprobeSession { "session" } else { "probe" };
        let program = match self.are_empty {
            true => self.programs.load_empty(attach_type)?,
            false => self.programs.load(name, BPF_PROG_TYPE_KPROBE, attach_type, 0)?,
        };
        Ok(Arc::clone(loaded.entry(attach_type).or_insert(Arc::new(program))))
    }
}

fn link_classic(
    program: BorrowedFd<'_>,
    path: &CStr,
    (FileOffset(offset), cookie): (FileOffset, u64),
    on_return: bool,
    thread: Pid,
) -> Result<OwnedFd> {
    let pmu = fs::read_to_string(PMU_TYPE).with_context(|| {
        format!("cannot read {PMU_TYPE}. memtrace needs a kernel with CONFIG_UPROBE_EVENTS")
    })?;
    let (type_, config) = (pmu.trim().parse()?, on_return.into());
    let mut attributes = perf_event_attr { type_, config, ..perf_event_attr::default() };
    attributes.config2 = offset;
    let event = perf::open_event(attributes, Some(path), thread)?;
    Ok(sys::link_perf_event(program, event.as_fd(), cookie)?)
}
