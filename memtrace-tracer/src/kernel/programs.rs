//! Loads the object's programs into the kernel, on top of the maps that aya has made.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use aya_obj::Object;
use aya_obj::generated::bpf_prog_type;

use super::map::data_of;
use super::sys::{self, AttachType, ProgramImage};

/// `r0 = 0; exit` and `r0 = 1; exit`.
const RETURN_CONSTANT: [[u64; 2]; 2] = [[0xb7, 0x95], [0xb7 | 1 << 32, 0x95]];

pub(super) struct Programs {
    object: Object,
    btf: OwnedFd,
}

impl Programs {
    pub(super) fn new(bytes: &[u8], ebpf: &aya::Ebpf) -> Result<Self> {
        let mut object = Object::parse(bytes)?;
        let features = aya::features().btf().context("this kernel does not take BTF")?;
        let btf = object.fixup_and_sanitize_btf(features)?.context("the BPF object has no BTF")?;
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
        Ok(Self { object, btf })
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
            let last_lines: Vec<&str> = log.lines().rev().take(3).collect();
            anyhow!(
                "the kernel rejects the program `{name}`: {error}. memtrace needs Linux 6.1 or later \
                 with CONFIG_BPF_EVENTS. The verifier ended with: {}",
                last_lines.into_iter().rev().collect::<Vec<_>>().join(" / ")
            )
        })
    }

    /// Attaches each named program to its raw tracepoint.
    pub(super) fn attach_raw(&self, programs: &[(&str, &CStr)]) -> Result<Vec<OwnedFd>> {
        let attach = |&(name, tracepoint): &(&str, &CStr)| {
            let program = self.load(
                name,
                bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT,
                AttachType::Unspecified,
                0,
            )?;
            sys::link_tracepoint(program.as_fd(), Some(tracepoint))
                .with_context(|| format!("cannot attach to {tracepoint:?}"))
        };
        programs.iter().map(attach).collect()
    }

    /// A uprobe program that does nothing: the benchmark's measure of the traps alone.
    pub(super) fn load_empty(&self, attach_type: AttachType) -> Result<OwnedFd> {
        let code = RETURN_CONSTANT[usize::from(attach_type == AttachType::UprobeSession)];
        let image = ProgramImage {
            name: "empty",
            program_type: bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32,
            attach_type,
            attach_btf_id: 0,
            instructions: &aya_obj::copy_instructions(bytemuck::bytes_of(&code))?,
            license: &self.object.license,
            btf: self.btf.as_fd(),
            function_info: &[],
        };
        Ok(sys::load_program(&image, &mut [])?)
    }
}
