//! From an address in a module, or in the kernel, to the functions there. A wrong name is worse than
//! none, so an address must lie inside a symbol, not merely after one.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
use memtrace_common::unwind::ModuleId;
use memtrace_profile::record::Function;

use super::debuginfod::Debuginfod;
use super::demangle::plain_name;
use crate::inspect::{Module, SymbolFile};
use crate::kernel::KernelNames;

/// Parsed DWARF is large, and a service soon stops showing new stacks.
const KEEP_IDLE: Duration = Duration::from_secs(30);

struct Parsed {
    /// Module IDs and descriptor numbers are both reused.
    module: Weak<Module>,
    symbolizer: Symbolizer,
    last_used: Instant,
}

enum Download {
    Pending,
    Done(Option<SymbolFile>),
}

pub(super) struct Symbols {
    kernel: KernelNames,
    parsed: HashMap<ModuleId, Parsed>,
    debuginfod: Option<Debuginfod>,
    downloads: HashMap<String, Download>,
    last_eviction: Instant,
}

impl Symbols {
    pub(super) fn new(kernel: KernelNames) -> Self {
        Self {
            kernel,
            parsed: HashMap::new(),
            debuginfod: Debuginfod::from_environment(),
            downloads: HashMap::new(),
            last_eviction: Instant::now(),
        }
    }

    /// The function at `address`, then each one inlined there.
    pub(super) fn functions(&mut self, module: &Arc<Module>, address: u64) -> Vec<Function> {
        self.request_debug_file(module);
        let downloaded = match module.build_id.as_ref().and_then(|id| self.downloads.get(id)) {
            Some(Download::Done(file)) => file.as_ref(),
            _ => None,
        };
        let symbolizer = symbolizer(&mut self.parsed, module);
        // Where the DWARF is damaged, the symbol table may still be good.
        let files = downloaded.into_iter().chain(&module.symbol_files);
        let mut attempts = files
            .flat_map(|file| [(file, true), (file, false)])
            .filter(|&(file, dwarf)| file.has_dwarf || !dwarf);
        let found = attempts.find_map(|(file, debug_syms)| {
            let source = Source::Elf(Elf { debug_syms, ..Elf::new(file.path()?) });
            let symbol = look_up(symbolizer, &source, address)?;
            let is_inside =
                symbol.size.is_some() || symbol.code_info.is_some() || symbol.offset == 0;
            (is_inside && !symbol.name.is_empty()).then(|| functions(&symbol))
        });
        found.unwrap_or_default()
    }

    /// The kernel function at `address`, and the offset into it.
    pub(super) fn kernel_function(&mut self, address: u64) -> Option<(Function, u64)> {
        self.kernel.function(address).map(|(name, offset)| (function(&name, None), offset))
    }

    fn request_debug_file(&mut self, module: &Module) {
        if let (Some(debuginfod), Some(build_id)) = (&self.debuginfod, &module.build_id)
            && !module.symbol_files.iter().any(|file| file.has_dwarf)
            && !self.downloads.contains_key(build_id)
            && debuginfod.requests.send(build_id.clone()).is_ok()
        {
            self.downloads.insert(build_id.clone(), Download::Pending);
        }
    }

    pub(super) fn is_fetching(&self, module: &Module) -> bool {
        matches!(
            module.build_id.as_ref().and_then(|id| self.downloads.get(id)),
            Some(Download::Pending)
        )
    }

    /// The build IDs whose debug files have arrived, after waiting up to `patience` for any answer.
    pub(super) fn take_fetched(&mut self, patience: Duration) -> Vec<String> {
        let Some(Debuginfod { answers, .. }) = &self.debuginfod else {
            return Vec::new();
        };
        let mut arrived = Vec::new();
        for (build_id, file) in answers.recv_timeout(patience).into_iter().chain(answers.try_iter())
        {
            let file = file.and_then(|file| SymbolFile::with_build_id(file, &build_id));
            arrived.extend(file.is_some().then(|| build_id.clone()));
            self.downloads.insert(build_id, Download::Done(file));
        }
        arrived
    }

    pub(super) fn evict_idle(&mut self) {
        if self.last_eviction.elapsed() > KEEP_IDLE / 2 {
            self.last_eviction = Instant::now();
            self.parsed.retain(|_, parsed| parsed.last_used.elapsed() < KEEP_IDLE);
            // That, and what queries and ended traces have freed meanwhile.
            crate::return_free_memory();
        }
    }
}

fn symbolizer<'a>(all: &'a mut HashMap<ModuleId, Parsed>, module: &Arc<Module>) -> &'a Symbolizer {
    let (id, module) = (module.id, Arc::downgrade(module));
    if all.get(&id).is_some_and(|parsed| !parsed.module.ptr_eq(&module)) {
        all.remove(&id);
    }
    let parsed = all.entry(id).or_insert_with(|| Parsed {
        module,
        symbolizer: Symbolizer::builder()
            .enable_auto_reload(false)
            .enable_demangling(false)
            .build(),
        last_used: Instant::now(),
    });
    parsed.last_used = Instant::now();
    &parsed.symbolizer
}

/// A panic over one target's file must not end the tracing of the others.
fn look_up<'a>(symbolizer: &'a Symbolizer, source: &Source<'_>, address: u64) -> Option<Sym<'a>> {
    catch_unwind(AssertUnwindSafe(|| {
        symbolizer.symbolize_single(source, Input::VirtOffset(address))
    }))
    .ok()?
    .ok()?
    .into_sym()
}

fn functions(symbol: &Sym<'_>) -> Vec<Function> {
    let inlined =
        symbol.inlined.iter().map(|inlined| function(&inlined.name, inlined.code_info.as_ref()));
    let all = std::iter::once(function(&symbol.name, symbol.code_info.as_deref())).chain(inlined);
    all.filter(|function| !function.name.is_empty()).collect()
}

fn function(symbol: &str, code: Option<&CodeInfo<'_>>) -> Function {
    Function {
        name: plain_name(symbol),
        file: code.map(|code| code.to_path().to_string_lossy().into_owned()),
        line: code.and_then(|code| code.line),
    }
}
