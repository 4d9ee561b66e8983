//! How large a day of history is, and how long reports on it take.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::table::{Spread, Table};
use super::tools::Lab;
use crate::shell::Run;

pub(super) fn run(lab: &Lab) -> Result<Vec<Table>> {
    let columns = [
        "The store, MB",
        "`flame --since 10m`, ms",
        "`leaks`, ms",
        "Stacks that leak",
        "Of those, listed",
    ];
    let mut table = Table::new("A day of history", &columns);
    for stacks in [10_000, 100_000] {
        let store = lab.scratch.path().join(format!("day-{stacks}.memtrace"));
        Command::new(lab.target_dir.join("release/examples/day"))
            .arg(&store)
            .arg(stacks.to_string())
            .run()?;
        let (mut flame, mut leaks, mut found) = (Spread::default(), Spread::default(), 0);
        for _ in 0..lab.runs {
            for (spread, words) in [
                (&mut flame, ["flame", "--since", "10m"]),
                (&mut leaks, ["leaks", "--format", "json"]),
            ] {
                let (mut report, begun) =
                    (Command::new(lab.target_dir.join("release/memtrace")), Instant::now());
                let output =
                    report.args(words).arg("-i").arg(&store).stderr(Stdio::null()).output()?;
                spread.add(begun.elapsed().as_secs_f64() * 1000.0);
                ensure!(output.status.success(), "{words:?} failed");
                let verdict: serde_json::Value =
                    serde_json::from_slice(&output.stdout).unwrap_or_default();
                found = verdict["suspects"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|suspect| suspect["stacks"].as_u64())
                    .sum();
            }
        }
        let [megabytes, planted, found] =
            [store.metadata()?.len() / 1_000_000, stacks / 1000, found]
                .map(|it| Spread::of(it as f64));
        table.add(&format!("{stacks} stacks"), &[megabytes, flame, leaks, planted, found]);
    }
    Ok(vec![table])
}
