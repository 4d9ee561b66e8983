//! Attaches probes to a file, for one process, by whichever kind of link is asked for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString};
use std::fmt;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_KPROBE;
use memtrace_common::probe::{Flags, Probe, Role};
use perf_event_open_sys::bindings::perf_event_attr;

use super::Lease;
use super::closer::{Closer, Links};
use super::programs::Programs;
use super::sys::{self, AttachType};
use crate::process::{Pid, path_of};

const PMU_TYPE: &str = "/sys/bus/event_source/devices/uprobe/type";

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkKind {
    /// The program decides, call by call, whether the return is probed.
    Session,
    Multi,
    /// One perf event for each probe. They fall silent when the thread that they name exits.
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

/// A probe and its place in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    pub(crate) offset: u64,
    pub(crate) probe: Probe,
}

impl Site {
    fn needs_return_probe(&self) -> bool {
        !matches!(self.probe.role, Role::FREE | Role::RET)
            && !self.probe.flags.has(Flags::ENDS_AT_RET)
    }
}

pub(crate) struct Uprobes {
    pub(super) programs: Programs,
    loaded: HashMap<AttachType, OwnedFd>,
    are_empty: bool,
    closer: Closer,
}

impl Uprobes {
    pub(super) fn new(programs: Programs) -> Result<Self> {
        Ok(Self { programs, loaded: HashMap::new(), are_empty: false, closer: Closer::start()? })
    }

    pub(super) fn use_empty_programs(&mut self) {
        self.loaded.clear();
        self.are_empty = true;
    }

    /// Attaches in the order of `sites`, but return probes first, so that no call is seen to begin
    /// whose end would be missed. They come off in the opposite order.
    pub(crate) fn attach(
        &mut self,
        kind: LinkKind,
        file: &File,
        sites: &[Site],
        thread: Pid,
        lease: &Arc<Lease>,
    ) -> Result<Links> {
        let path = CString::new(path_of(file).into_os_string().into_encoded_bytes())?;
        let with_cookie = |site: &Site| (site.offset, site.probe.cookie(lease.slot));
        let paired = || sites.iter().filter(|site| site.needs_return_probe());
        let returned = Probe::new(Role::RETURNED, Flags::default()).cookie(lease.slot);
        let returns: Vec<_> = paired().map(|site| (site.offset, returned)).collect();
        let all: Vec<_> = sites.iter().map(with_cookie).collect();
        let groups = match kind {
            LinkKind::Session => {
                let unpaired = sites.iter().filter(|site| !site.needs_return_probe());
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

        let mut links = self.closer.links(lease);
        for (attach_type, on_return, probes) in
            groups.into_iter().filter(|group| !group.2.is_empty())
        {
            let program = self.program(attach_type)?;
            if kind == LinkKind::Classic {
                for probe in probes {
                    links.fds.push(link_classic(program, &path, probe, on_return, thread)?);
                }
            } else {
                links.fds.push(sys::link_uprobes(
                    program,
                    attach_type,
                    &path,
                    &probes,
                    on_return,
                    thread,
                )?);
            }
        }
        Ok(links)
    }

    /// The kernel ties a program to one attach type, so each is loaded when first needed.
    fn program(&mut self, attach_type: AttachType) -> Result<BorrowedFd<'_>> {
        let name = if attach_type == AttachType::UprobeSession { "session" } else { "probe" };
        let program: &OwnedFd = match self.loaded.entry(attach_type) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(slot) if self.are_empty => {
                slot.insert(self.programs.load_empty(attach_type)?)
            }
            Entry::Vacant(slot) => {
                slot.insert(self.programs.load(name, BPF_PROG_TYPE_KPROBE, attach_type, 0)?)
            }
        };
        Ok(program.as_fd())
    }
}

fn link_classic(
    program: BorrowedFd<'_>,
    path: &CStr,
    (offset, cookie): (u64, u64),
    on_return: bool,
    thread: Pid,
) -> Result<OwnedFd> {
    let pmu = fs::read_to_string(PMU_TYPE).with_context(|| {
        format!("cannot read {PMU_TYPE}. memtrace needs a kernel with CONFIG_UPROBE_EVENTS")
    })?;
    let (type_, config) = (pmu.trim().parse()?, on_return.into());
    let mut attributes = perf_event_attr { type_, config, ..perf_event_attr::default() };
    attributes.config2 = offset;
    let event = sys::open_perf_event(attributes, Some(path), thread)?;
    Ok(sys::link_perf_event(program, event.as_fd(), cookie)?)
}
