//! The BPF object. aya makes its maps, and its programs are loaded on top of those as they are needed.

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{MapData, RingBuf};
use aya_obj::generated::bpf_prog_type;
use aya_obj::maps::BtfMap;
use aya_obj::{Object, ProgramSection};
use bytemuck::{Pod, Zeroable};
use memtrace_common::kernel::Settings;

use super::hazards;
use super::layout::Layout;
use super::map::{Map, SharedArray, SharedWords, data_of};
use super::sys::{self, AttachType, MapTypes, ProgramImage};
use crate::target::arch::BPF_OBJECT;
use crate::target::{page_bytes, restrictions};

/// The inode of the initial PID namespace, which the kernel calls `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
/// These two programs are `r0 = 0; exit` and `r0 = 1; exit`.
const RETURN_CONSTANT: [[u64; 2]; 2] = [[0xb7, 0x95], [0xb7 | 1 << 32, 0x95]];

pub(super) type Log = aya_log::EbpfLogger<&'static dyn log::Log>;

pub(super) struct Programs {
    object: Object,
    btf: OwnedFd,
    task_iterator_type: u32,
    /// Programs that are loaded later still refer to these maps by descriptor.
    maps: Mutex<HashMap<String, aya::maps::Map>>,
    log: Mutex<Option<Log>>,
}

impl Programs {
    pub(super) fn new(layout: &Layout) -> Result<Self> {
        let mut ebpf = aya::EbpfLoader::new()
            .override_global("SETTINGS", bytemuck::bytes_of(&settings(layout)?), true)
            .load(BPF_OBJECT)
            .context(
                "cannot create the BPF maps. Check that the kernel is Linux 6.1 or later, and that \
                 enough memory is free",
            )?;
        let mut object = Object::parse(BPF_OBJECT)?;
        let is_supported = |feature| aya::sys::is_btf_feature_supported(feature).unwrap_or(false);
        let btf = object.fixup_and_sanitize_btf(|| Some(is_supported))?;
        let btf = btf.context("the BPF object has no BTF")?;
        let btf = sys::load_btf(&btf.to_bytes())?;

        let definitions = std::mem::take(&mut object.maps);
        let mut descriptors = HashMap::new();
        for (name, map) in ebpf.maps() {
            descriptors.insert(name, data_of(map)?.fd().as_fd().as_raw_fd());
        }
        let maps = definitions
            .iter()
            .filter_map(|(name, map)| Some((name.as_str(), *descriptors.get(name.as_str())?, map)));
        let text_sections = object.functions.keys().map(|&(section, _)| section).collect();
        object.relocate_maps(maps, &text_sections)?;
        object.relocate_calls(&text_sections)?;
        object.maps = definitions;
        // What is not needed to load a program would stay in memory for as long as memtrace runs.
        (object.btf, object.btf_ext) = (None, None);
        object.functions.values_mut().for_each(|function| function.line_info = Default::default());
        let log = aya_log::EbpfLogger::init(&mut ebpf)?;
        let names: Vec<String> = ebpf.maps().map(|(name, _)| name.to_owned()).collect();
        let maps = names.into_iter().filter_map(|name| ebpf.take_map(&name).map(|map| (name, map)));
        Ok(Self {
            object,
            btf,
            task_iterator_type: layout.task_iterator_type,
            maps: Mutex::new(maps.collect()),
            log: Mutex::new(Some(log)),
        })
    }

    fn maps(&self) -> MutexGuard<'_, HashMap<String, aya::maps::Map>> {
        self.maps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open<T>(&self, name: &str, open: fn(&aya::maps::Map) -> Result<T>) -> Result<T> {
        let opened = self.maps().get(name).context("there is no such map").and_then(open);
        opened.with_context(|| format!("cannot use the BPF map {name}"))
    }

    pub(super) fn map<K: Pod, V: Pod>(&self, name: &str) -> Result<Map<K, V>> {
        self.open(name, Map::open)
    }

    pub(super) fn shared_array<T: SharedWords>(&self, name: &str) -> Result<SharedArray<T>> {
        self.open(name, SharedArray::open)
    }

    /// The types of the maps that belong in an array of maps.
    pub(super) fn inner_types(&self, name: &str) -> Result<MapTypes> {
        let inner = self.object.maps.get(name).and_then(aya_obj::Map::inner);
        let Some(aya_obj::Map::Btf(BtfMap { def, .. })) = inner else {
            bail!("the BPF map {name} is no array of maps");
        };
        let btf = self.btf.try_clone()?;
        Ok(MapTypes { btf, key: def.btf_key_type_id, value: def.btf_value_type_id })
    }

    /// Hands over a ring buffer. A ring has only one reader, so a second call for it fails.
    pub(super) fn take_ring(&self, name: &str) -> Result<RingBuf<MapData>> {
        let ring = self.maps().remove(name);
        Ok(ring.with_context(|| format!("the ring {name} has a reader already"))?.try_into()?)
    }

    /// Hands over the programs' log, which has only one reader too.
    pub(super) fn take_log(&self) -> Result<Log> {
        let log = self.log.lock().unwrap_or_else(PoisonError::into_inner).take();
        log.context("the programs' log has a reader already")
    }

    pub(super) fn load(
        &self,
        name: &str,
        program_type: bpf_prog_type,
        attach_type: AttachType,
        attach_btf_id: u32,
    ) -> Result<OwnedFd> {
        let program =
            self.object.programs.get(name).with_context(|| format!("no program {name}"))?;
        let function = &self.object.functions[&program.function_key()];
        let image = ProgramImage {
            name,
            program_type: program_type as u32,
            attach_type,
            attach_btf_id,
            may_sleep: matches!(program.section, ProgramSection::Iter { sleepable: true }),
            instructions: &function.instructions,
            license: &program.license,
            btf: self.btf.as_fd(),
            function_info: &function.func_info.func_info_bytes(),
        };
        sys::load_program(&image, &mut []).map_err(|error| {
            let mut log = vec![0; 16 << 20];
            let _ = sys::load_program(&image, &mut log);
            let log = String::from_utf8_lossy(&log[..memchr::memchr(0, &log).unwrap_or(0)]);
            tracing::debug!("{log}");
            if let Some(ban) = restrictions::lockdown_ban(&log) {
                return anyhow!(ban);
            }
            let last_lines: Vec<&str> = log.lines().rev().take(3).collect();
            anyhow!(
                "the kernel rejects the program `{name}`: {error}. memtrace needs Linux 6.1 or later \
                 with CONFIG_BPF_EVENTS. The verifier ended with: {}",
                last_lines.into_iter().rev().collect::<Vec<_>>().join(" / ")
            )
        })
    }

    /// Loads a program for [`sys::iterate_threads`].
    pub(super) fn load_iterator(&self, name: &str) -> Result<OwnedFd> {
        let kind = bpf_prog_type::BPF_PROG_TYPE_TRACING;
        self.load(name, kind, AttachType::Iterator, self.task_iterator_type)
    }

    /// Loads a uprobe program that does nothing, with which the benchmark measures the traps alone.
    pub(super) fn load_empty(&self, attach_type: AttachType) -> Result<OwnedFd> {
        let code = RETURN_CONSTANT[usize::from(attach_type == AttachType::UprobeSession)];
        let image = ProgramImage {
            name: "empty",
            program_type: bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32,
            attach_type,
            attach_btf_id: 0,
            may_sleep: false,
            instructions: &aya_obj::copy_instructions(bytemuck::bytes_of(&code))?,
            license: &self.object.license,
            btf: self.btf.as_fd(),
            function_info: &[],
        };
        Ok(sys::load_program(&image, &mut [])?)
    }
}

fn settings(layout: &Layout) -> Result<Settings> {
    let namespace = fs::metadata("/proc/self/ns/pid").context("/proc is not mounted")?.ino();
    let version = fs::read_to_string("/proc/version")?;
    Ok(Settings {
        offsets: layout.offsets,
        space: layout.space.unwrap_or_else(Zeroable::zeroed),
        pid_namespace: if namespace == INITIAL_PID_NAMESPACE { 0 } else { namespace.try_into()? },
        reads_in_interrupts: hazards::may_read_in_interrupts(&version).into(),
        page_bytes: page_bytes().try_into()?,
        address_bits: address_bits(),
    })
}

/// The kernel puts a program's random bytes on its first stack, which is at the top of its address space.
fn address_bits() -> u32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getauxval(libc::AT_RANDOM) }.bit_width()
}
