//! What `record` says on standard error while it runs, and when it is done.

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use memtrace_profile::analysis::leaks::MIN_HISTORY_MS;
use memtrace_profile::analysis::top::{self, By};
use memtrace_profile::query::Selection;
use memtrace_profile::record::Update;
use memtrace_profile::render::{caption, names};
use memtrace_profile::store::Reader;
use memtrace_profile::trace::TraceId;
use memtrace_profile::units::{bytes, duration};

pub(super) struct Progress {
    begun: Instant,
    is_on_terminal: bool,
    held: HashMap<TraceId, u64>,
    /// Of the line that is showing.
    width: usize,
}

impl Progress {
    pub(super) fn new() -> Self {
        let is_on_terminal = crate::progress::has_terminal();
        Self { begun: Instant::now(), is_on_terminal, held: HashMap::new(), width: 0 }
    }

    pub(super) fn show(&mut self, updates: &[Update]) {
        for Update { trace, point, .. } in updates {
            match point.as_ref().filter(|_| trace.is_live()) {
                Some(point) => _ = self.held.insert(trace.id, point.levels.heap_bytes),
                None if !trace.is_live() => _ = self.held.remove(&trace.id),
                None => {}
            }
        }
        let elapsed = duration(self.begun.elapsed().as_secs() * 1000);
        self.draw(&format!("[memtrace {elapsed}: {} held]", bytes(self.held.values().sum())));
    }

    pub(super) fn clear(&mut self) {
        self.draw("");
    }

    /// At the right edge, with the cursor put back, to keep out of a command's own output.
    fn draw(&mut self, line: &str) {
        self.width = self.width.max(line.len());
        if self.is_on_terminal && self.width > 0 {
            eprint!("\x1b7\x1b[999C\x1b[{0}D{line:>0$}\x1b8", self.width);
        }
    }

    pub(super) fn summarize(&self, path: &Path) {
        let shown = path.display();
        let mut next = format!("memtrace flame -i {shown} > out.svg");
        if let Ok(profile) =
            Reader::open(path).and_then(|file| Selection::default().shown_profile(&file))
        {
            eprintln!("memtrace: {}", caption::headline(&profile));
            for row in
                top::rows(&profile, By::Function, false).iter().take(3).filter(|row| row.flat > 0)
            {
                eprintln!("{:>12}  {}", bytes(row.flat), names::short(&row.name));
            }
            if profile.watched_ms >= MIN_HISTORY_MS {
                next += &format!(", or memtrace leaks -i {shown}");
            }
        }
        eprintln!("memtrace: wrote {shown}. To see it: {next}");
    }
}
