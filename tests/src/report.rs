//! `memtrace export --format json`, and what tests ask of it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::Truth;

/// The functions under which libc, the loader or a language's runtime keeps memory for itself. A program
/// cannot know how much that is, so it gives no figure for them. Each is matched as part of a name, because
/// libc's debug symbols say `__pthread_create_2_1` where its stripped file says `pthread_create`.
const RUNTIME_FUNCTIONS: &[&str] = &[
    // A thread has a stack and a table of its thread-local storage, which outlive it in a cache.
    "pthread_create",
    // The loader keeps records of each library. glibc's `pthread_exit` loads one to unwind with.
    "dlopen",
    "pthread_exit",
    // Before `main`, the loader maps libraries and runs their constructors, such as the one in which
    // libstdc++ sets memory aside for exceptions. The loader's entry has no symbol, so it goes by the
    // file's name. A static program does some of the same in `_dl_non_dynamic_init`.
    crate::arch::LOADER,
    "_dl_non_dynamic_init",
    // In a static program, the first exception makes libgcc sort the unwind tables.
    "_Unwind_Find_FDE",
    // Rust's runtime registers the destructors of its thread-local variables.
    "__cxa_thread_atexit_impl",
    // mimalloc takes a private heap's own tables from the default heap.
    "mi_heap_new",
];

#[derive(Debug, Deserialize)]
pub struct Report {
    pub total: u64,
    pub exact: bool,
    pub complete: bool,
    pub in_bursts: bool,
    pub watched_ms: u64,
    pub margin: Option<u64>,
    pub losses: BTreeMap<String, u64>,
    pub notices: Vec<String>,
    pub traces: Vec<Value>,
    pub samples: Vec<Sample>,
}

#[derive(Debug, Deserialize)]
pub struct Sample {
    pub value: u64,
    pub pid: u32,
    pub truncated: Option<String>,
    /// Outermost first.
    pub stack: Vec<String>,
    pub frames: Vec<Value>,
}

impl Sample {
    pub fn has(&self, function: &str) -> bool {
        self.stack.iter().any(|name| name == function)
    }

    /// Whether these functions are on the stack, outermost first, with or without others between.
    pub fn passes_through(&self, functions: &[&str]) -> bool {
        let mut stack = self.stack.iter();
        functions.iter().all(|function| stack.any(|name| name == function))
    }
}

impl Report {
    /// The sum of the stacks that pass through `function`.
    pub fn under(&self, function: &str) -> u64 {
        self.samples.iter().filter(|sample| sample.has(function)).map(|sample| sample.value).sum()
    }

    /// How many of these were lost. The names are those of `losses`, such as `frees`.
    pub fn lost(&self, what: &str) -> u64 {
        self.losses.get(what).copied().unwrap_or(0)
    }

    /// Asserts that the report admits just so many of these losses, and then has it pass for one without them.
    #[track_caller]
    pub fn excuse(&mut self, what: &str, count: u64) {
        assert_eq!((self.losses.remove(what), self.complete), (Some(count), false));
        let sees_all = self.traces.iter().all(|trace| trace["blind"] == false);
        self.complete = self.losses.is_empty() && sees_all && !self.in_bursts;
    }

    /// The share of the total whose stack reaches the entry of its program or thread.
    pub fn whole_share(&self) -> f64 {
        let whole = self.samples.iter().filter(|sample| sample.truncated.is_none());
        whole.map(|sample| sample.value).sum::<u64>() as f64 / self.total as f64
    }

    /// The report's figure for each function of `truth`.
    ///
    /// Each stack counts for the innermost function on it that the program gave a figure for.
    pub fn figures(&self, truth: &Truth) -> BTreeMap<String, u64> {
        assert!(!truth.0.is_empty(), "the program told nothing");
        let mut found: BTreeMap<String, u64> =
            truth.0.keys().map(|site| (site.clone(), 0)).collect();
        for sample in &self.samples {
            if let Some(site) = sample.stack.iter().rfind(|name| truth.0.contains_key(*name)) {
                *found.get_mut(site).unwrap() += sample.value;
            }
        }
        found
    }

    /// Asserts that every figure is the program's own, to the byte, that every stack is whole, and
    /// that nothing else is held but the runtime's own memory.
    #[track_caller]
    pub fn assert_exact(&self, truth: &Truth) {
        assert_eq!(self.figures(truth), truth.0, "{:?}", self.notices);
        assert!(self.exact && self.losses.is_empty() && self.complete, "{:?}", self.notices);
        let cut: Vec<_> = self
            .samples
            .iter()
            .filter(|sample| sample.truncated.is_some())
            .map(|sample| &sample.stack)
            .collect();
        assert!(cut.is_empty(), "{cut:?}");
        let is_explained = |function: &String| {
            truth.0.contains_key(function)
                || RUNTIME_FUNCTIONS.iter().any(|name| function.contains(name))
        };
        let phantoms: Vec<_> = (self.samples.iter())
            .filter(|sample| !sample.stack.iter().any(is_explained))
            .map(|sample| format!("{} under {}", sample.value, sample.stack.join(";")))
            .collect();
        assert!(phantoms.is_empty(), "the program does not hold {phantoms:#?}");
    }

    /// Asserts that every figure is within this share of the program's own.
    #[track_caller]
    pub fn assert_near(&self, truth: &Truth, tolerance: f64) {
        self.assert_near_or_above(truth, tolerance, 0);
    }

    /// The same, but beyond that share the figures may together be up to `excess` too high.
    #[track_caller]
    pub fn assert_near_or_above(&self, truth: &Truth, tolerance: f64, excess: u64) {
        let found = self.figures(truth);
        let (mut under, mut over) = (0, 0);
        for (site, &value) in &truth.0 {
            let margin = (value as f64 * tolerance) as u64;
            under += value.saturating_sub(found[site] + margin);
            over += found[site].saturating_sub(value + margin);
        }
        assert!(
            under == 0 && over <= excess,
            "found {found:?}, expected {truth:?} and up to {excess} more"
        );
    }
}
