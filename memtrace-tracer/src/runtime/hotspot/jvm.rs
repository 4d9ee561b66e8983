//! One JVM, from the mapping of `libjvm.so` until its layout is known.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use memtrace_binary::Binary;
use memtrace_common::address::{Address, Bias};
use memtrace_common::frame::Frame;
use memtrace_common::memory::Memory;
use memtrace_common::walk::RuntimeWalker;
use memtrace_common::walk::hotspot::{JavaFrame, Walker};
use memtrace_profile::record::{CodeKind, Cut, Function};

use super::code_cache::{self, CodeCache};
use super::compiled::Compiled;
use super::methods::Methods;
use super::names;
use super::structs::{Field, Structs, VARIABLE_PREFIX};
use crate::model::RawStack;
use crate::runtime::kind::{Detector, Runtime};
use crate::runtime::numbering::Numbering;
use crate::target::TargetMemory;

pub(in crate::runtime) const DETECTOR: Detector = Detector {
    variable_prefix: Some(VARIABLE_PREFIX),
    frames_in_memory: Some("Java"),
    detect: HotSpot::detect,
};

/// A library's tables are filled in by its constructors, soon after it is mapped.
const MAX_LOADING: Duration = Duration::from_secs(30);

pub(super) struct HotSpot {
    variables: HashMap<String, u64>,
    state: State,
    /// What each frame has been named. This is forgotten each tick, since classes get unloaded.
    recent: HashMap<Frame, Option<Vec<Frame>>>,
}

enum State {
    /// `call_stub` is the address of a variable that is set once the tables are complete.
    Starting {
        since: Instant,
        call_stub: Result<u64, String>,
    },
    Known(Box<Jvm>),
    Unknown(String),
}

struct Jvm {
    release: String,
    code_cache: CodeCache,
    methods: Methods,
    compiled: Compiled,
    /// `Universe::_collectedHeap`, and the start and size in words of its reservation.
    heap_fields: (u64, Field, Field),
    java_heap: Range<u64>,
    walker: Option<Walker>,
}

impl HotSpot {
    fn detect(binary: &Binary, bias: Bias) -> Option<Box<dyn Runtime>> {
        let own = binary.variables().iter().filter(|(name, _)| name.starts_with(VARIABLE_PREFIX));
        let variables: HashMap<_, _> =
            own.map(|(name, &address)| (name.clone(), bias.apply(address).0)).collect();
        let state = match variables.is_empty() {
            true if binary.name() != "libjvm.so" => return None,
            true => State::Unknown("it exports no VMStructs".to_owned()),
            false => State::Starting { since: Instant::now(), call_stub: Err(String::new()) },
        };
        Some(Box::new(Self { variables, state, recent: HashMap::new() }))
    }

    /// A JVM that has started, and whose layout is as `structs` say.
    #[cfg(feature = "fuzz")]
    pub(super) fn with_layout(structs: &Structs, memory: &TargetMemory) -> Result<Self> {
        let state = State::Known(Box::new(Jvm::new(structs, memory)?));
        Ok(Self { variables: HashMap::new(), state, recent: HashMap::new() })
    }

    fn jvm(&self) -> Option<&Jvm> {
        match &self.state {
            State::Known(jvm) => Some(jvm),
            _ => None,
        }
    }

    /// The functions at one of the walker's frames, innermost first. `None` if the walk had gone astray.
    pub(super) fn functions(&self, frame: Frame, memory: &TargetMemory) -> Option<Vec<Function>> {
        let jvm = self.jvm()?;
        let walker = jvm.walker.as_ref()?;
        let scopes = match JavaFrame::unpack(frame) {
            None => Vec::new(),
            Some(JavaFrame::Interpreted { method, bytecode }) => {
                vec![(method, Some(bytecode).filter(|&index| index != JavaFrame::NO_BYTECODE))]
            }
            Some(JavaFrame::Compiled { offset, compile_id, entry }) => {
                let pc = walker.code_start.wrapping_add(offset.into());
                let is_biased = jvm.methods.has_biased_streams;
                jvm.compiled.scopes(walker, (pc, compile_id, entry), is_biased, memory)?
            }
        };
        let functions = scopes
            .into_iter()
            .map(|(method, bytecode)| jvm.methods.function(method, bytecode, memory));
        let mut functions: Vec<Function> = functions.collect::<Option<_>>()?;
        functions.retain(|function| !names::is_hidden(&function.name));
        Some(functions)
    }

    fn start(&mut self, memory: &TargetMemory) -> Result<()> {
        ensure!(!memory.is_exhausted(), "its tables lead on without end");
        let State::Starting { since, call_stub } = &mut self.state else { return Ok(()) };
        let structs = || Structs::read(&self.variables, memory);
        if call_stub.is_err() {
            let found = structs().and_then(|structs| structs.address(code_cache::CALL_STUB_RETURN));
            *call_stub = found.map_err(|error| error.to_string());
        }
        if let Err(problem) = call_stub
            && since.elapsed() > MAX_LOADING
        {
            bail!("{problem}");
        }
        if call_stub
            .as_ref()
            .is_ok_and(|&address| memory.read(address).is_some_and(|stub| stub != 0))
        {
            memory.forget();
            self.state = State::Known(Box::new(Jvm::new(&structs()?, memory)?));
        }
        Ok(())
    }
}

impl Jvm {
    fn new(structs: &Structs, memory: &TargetMemory) -> Result<Self> {
        let version = memory.number(structs.address("Abstract_VM_Version::_vm_major_version")?, 4);
        // JDK 8, the last with one code heap, numbers its JVM 25.
        let major =
            if structs.address("CodeCache::_heaps").is_ok() { version.unwrap_or(0) } else { 8 };
        ensure!(major >= 8, "it calls itself JDK {major}");
        let release = memory.string_at(structs.address("Abstract_VM_Version::_s_vm_release")?);
        let reserved = structs.field("CollectedHeap::_reserved")?;
        let part = |name| structs.field(name).map(|field| field.within(reserved));
        Ok(Self {
            release: format!("JDK {major} (HotSpot {})", release.context("it names no release")?),
            code_cache: CodeCache::new(structs, major)?,
            methods: Methods::new(structs, major)?,
            compiled: Compiled::new(structs)?,
            heap_fields: (
                structs.address("Universe::_collectedHeap")?,
                part("MemRegion::_start")?,
                part("MemRegion::_word_size")?,
            ),
            java_heap: 0..0,
            walker: None,
        })
    }

    fn read_java_heap(&self, memory: &TargetMemory) -> Option<Range<u64>> {
        let (variable, start, words) = self.heap_fields;
        let heap = memory.read(variable)?;
        let start = start.get(heap, memory)?;
        Some(start..start.checked_add(words.get(heap, memory)?.checked_mul(8)?)?)
    }
}

impl Runtime for HotSpot {
    fn describe(&self) -> String {
        match &self.state {
            State::Starting { call_stub: Err(problem), .. } => {
                format!("a JVM whose tables make no sense yet ({problem})")
            }
            State::Starting { .. } => "a JVM that has not started yet".to_owned(),
            State::Known(jvm) => format!("{}; Java frames come from its VMStructs", jvm.release),
            State::Unknown(reason) => format!(
                "a JVM whose layout is not known ({reason}). For Java frames, start it with \
                 -XX:+PreserveFramePointer, and run `jcmd PID Compiler.perfmap` or perf-map-agent"
            ),
        }
    }

    fn refresh(&mut self, memory: &TargetMemory) {
        if let Err(error) = self.start(memory) {
            self.state = State::Unknown(format!("{error:#}"));
        }
        if let State::Known(jvm) = &mut self.state {
            // The interpreter gives back what it did not fill, so once is not enough.
            jvm.walker = jvm.code_cache.walker(memory).or(jvm.walker);
            if jvm.java_heap.is_empty() {
                jvm.java_heap = jvm.read_java_heap(memory).unwrap_or_default();
            }
        }
    }

    fn walker(&self) -> Option<RuntimeWalker> {
        self.jvm()?.walker.map(RuntimeWalker::HotSpot)
    }

    fn on_turn(&mut self) {
        self.recent = HashMap::new();
    }

    fn heap(&self) -> Option<Range<Address>> {
        self.jvm().map(|jvm| Address(jvm.java_heap.start)..Address(jvm.java_heap.end))
    }

    fn name_frames(&mut self, stack: &mut RawStack, memory: &TargetMemory, names: &mut Numbering) {
        for frame in std::mem::take(&mut stack.frames) {
            if !frame.module().is_hotspot() {
                stack.frames.push(frame);
                continue;
            }
            if !self.recent.contains_key(&frame) {
                let number = |function| names.named(function, CodeKind::Java);
                let named = self
                    .functions(frame, memory)
                    .and_then(|all| all.into_iter().map(number).collect());
                self.recent.insert(frame, named);
            }
            match &self.recent[&frame] {
                Some(frames) => stack.frames.extend_from_slice(frames),
                None => return stack.cut = Some(Cut::NoUnwindTable),
            }
        }
    }

    fn perf_map_function(&self, name: &str) -> Option<(Function, CodeKind)> {
        Some((Function { name: names::from_perf_map(name), ..Function::default() }, CodeKind::Java))
    }
}
