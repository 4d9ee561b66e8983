//! A Go program as one of a process's runtimes. Its frames need nothing here, since its file has a table
//! for them.

use std::ops::Range;

use memtrace_binary::Binary;
use memtrace_common::address::{Address, Bias};

use crate::runtime::kind::{Detector, Runtime};

pub(in crate::runtime) const DETECTOR: Detector =
    Detector { variable_prefix: None, frames_in_memory: None, detect: Go::detect };

/// Go's `mallocinit` puts the heap at 0xc000000000, and from 1.26 on at random below 2^46. Linux puts
/// nothing there unless it is asked to.
const HEAP: Range<Address> = Address(1 << 32)..Address(1 << 46);

struct Go {
    minor_version: Option<u32>,
}

impl Go {
    fn detect(binary: &Binary, _: Bias) -> Option<Box<dyn Runtime>> {
        Some(Box::new(Self { minor_version: binary.go()?.minor_version() }))
    }
}

impl Runtime for Go {
    fn describe(&self) -> String {
        self.minor_version.map_or_else(|| "Go".to_owned(), |minor| format!("Go 1.{minor}"))
    }

    fn heap(&self) -> Option<Range<Address>> {
        Some(HEAP)
    }
}
