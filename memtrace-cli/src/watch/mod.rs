//! `memtrace watch`: a daemon's stream, as a live table on a terminal, or as JSON lines.

mod board;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Result, ensure};
use memtrace_api::Client;
use memtrace_profile::time::{rfc3339, start_of};
use memtrace_profile::trace::TraceId;
use serde_json::json;

use self::board::{Board, Process};
use crate::selection::Selection;

#[derive(clap::Args)]
#[command(after_help = "\
memtraced must be running. On a terminal, this shows a live table of the traced processes: Enter \
shows a process's stacks, Esc goes back, s changes the sort order, and q quits. When piped, it \
prints one line of JSON per process per second.

Examples:
  memtrace watch
  memtrace watch --name redis-server | jq .value")]
pub(crate) struct Watch {
    /// When output is piped, how many stacks each JSON line lists: those that changed most in that
    /// second
    #[arg(short = 'n', long, value_name = "N", default_value_t = 10)]
    stacks: usize,
    #[command(flatten)]
    selection: Selection,
}

impl Watch {
    pub(crate) fn run(self) -> Result<()> {
        let (selection, client) = (self.selection.chosen(), self.selection.origin.daemon()?);
        let query = &selection.query;
        ensure!(
            query.at.is_none() && query.until.is_none() && !query.previous,
            "watch shows the present only. To look at the past with --at, --until or --previous, \
             use `memtrace top`"
        );
        let board = Arc::new(Mutex::new(Board::new(selection)));
        if io::stdout().is_terminal() {
            let fed = Arc::clone(&board);
            return screen::run(&board, thread::spawn(move || feed(&client, &fed, |_, _| Ok(()))));
        }
        feed(&client, &board, |board, id| match board.processes.get(&id) {
            Some(process) => writeln!(io::stdout(), "{}", self.line(process)),
            None => Ok(()),
        })
    }

    fn line(&self, process: &Process) -> serde_json::Value {
        let mut changed: Vec<_> =
            process.stacks.iter().filter(|(_, figures)| figures.change != 0).collect();
        changed.sort_by_key(|(_, figures)| std::cmp::Reverse(figures.change.abs()));
        let stacks = changed.into_iter().take(self.stacks);
        let stacks = stacks.map(|(names, figures)| json!({ "stack": &names[..], "value": figures.value, "change": figures.change }));
        json!({
            "time": rfc3339(start_of(process.point.start)),
            "trace": process.trace.id,
            "pid": process.trace.pid,
            "name": process.trace.name,
            "end": process.trace.end,
            "value": process.total().value,
            "change": process.total().change,
            "levels": process.point.levels,
            "flows": process.point.flows,
            "stacks": stacks.collect::<Vec<_>>(),
        })
    }
}

/// Applies the stream until the daemon stops, and tells `on_second` of each second that is complete.
fn feed(
    client: &Client,
    board: &Mutex<Board>,
    mut on_second: impl FnMut(&Board, TraceId) -> io::Result<()>,
) -> Result<()> {
    let selection = Board::lock(board).selection.clone();
    let mut ticks = client.watch(&selection.query.filter)?;
    while let Some(tick) = ticks.next() {
        let mut board = Board::lock(board);
        let mut written = Ok(());
        board.apply(tick?, client, |board, id| written = on_second(board, id));
        written?;
        if board.needs_new_stream() {
            ticks = client.watch(&selection.query.filter)?;
            board.begin_new_stream();
        }
    }
    let mut board = Board::lock(board);
    Ok(board.close().into_iter().try_for_each(|id| on_second(&board, id))?)
}
