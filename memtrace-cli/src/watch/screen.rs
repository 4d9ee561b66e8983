//! The terminal's side of `watch`: processes, one process's stacks, and the frames of one stack.

use std::cmp::Reverse;
use std::sync::Mutex;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow};
use memtrace_profile::profile::Unit;
use memtrace_profile::text::printable;
use memtrace_profile::trace::TraceId;
use memtrace_profile::units::{bytes, percent};
use ratatui::Frame;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState};

use super::board::{Board, Figures, Names, Process};

const REDRAW: Duration = Duration::from_millis(250);
const MAX_ROWS: usize = 1000;
const KEYS: &str = "↑↓ choose · Enter stacks · Esc back · s sort · q quit";
type SortKey = fn(&Figures) -> i64;
const SORTS: [(&str, SortKey); 3] = [
    ("total", |figures| figures.value),
    ("last second", |figures| figures.change),
    ("since start", |figures| figures.growth),
];

/// What a row stands for. The choice follows it as the order changes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Process(TraceId),
    Stack(Names),
}

#[derive(Default)]
struct Screen {
    inside: Option<TraceId>,
    sort: usize,
    items: Vec<Item>,
    chosen: Option<Item>,
    table: TableState,
}

/// Returns when the user quits, or with what ended `feeder`.
pub(super) fn run(board: &Mutex<Board>, feeder: JoinHandle<Result<()>>) -> Result<()> {
    let (mut terminal, mut screen) = (ratatui::try_init()?, Screen::default());
    let mut show = || {
        while !feeder.is_finished() {
            terminal.draw(|frame| screen.draw(frame, &Board::lock(board)))?;
            if event::poll(REDRAW)?
                && let Event::Key(key) = event::read()?
                && !screen.on_key(key)
            {
                break;
            }
        }
        anyhow::Ok(())
    };
    let shown = show();
    ratatui::restore();
    if feeder.is_finished() {
        feeder.join().map_err(|_| anyhow!("reading live updates from the daemon failed"))??;
        eprintln!("the daemon has stopped. To see what it recorded, run `memtrace top`");
    }
    shown
}

impl Screen {
    /// Returns whether to go on.
    fn on_key(&mut self, key: KeyEvent) -> bool {
        let row = self.table.selected().unwrap_or(0);
        let mut go_to =
            |row: usize| self.chosen = self.items.get(row).or(self.items.last()).cloned();
        match key.code {
            KeyCode::Char('q') => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Up | KeyCode::Char('k') => go_to(row.saturating_sub(1)),
            KeyCode::Down | KeyCode::Char('j') => go_to(row + 1),
            KeyCode::PageUp => go_to(row.saturating_sub(20)),
            KeyCode::PageDown => go_to(row + 20),
            KeyCode::Char('s') | KeyCode::Tab => {
                (self.sort, self.chosen) = ((self.sort + 1) % SORTS.len(), None)
            }
            KeyCode::Enter | KeyCode::Right => {
                if let Some(&Item::Process(id)) = self.items.get(row) {
                    (self.inside, self.chosen) = (Some(id), None);
                }
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => {
                self.chosen = self.inside.take().map(Item::Process)
            }
            _ => {}
        }
        true
    }

    fn draw(&mut self, frame: &mut Frame<'_>, board: &Board) {
        let metric = board.selection.query.metric;
        let inside = self.inside.and_then(|id| board.processes.get(&id));
        let mut rows: Vec<(Item, Figures)> = match inside {
            Some(process) => process
                .stacks
                .iter()
                .map(|(names, figures)| (Item::Stack(names.clone()), *figures))
                .collect(),
            None => board
                .processes
                .iter()
                .map(|(&id, process)| (Item::Process(id), process.total()))
                .collect(),
        };
        rows.retain(|(_, figures)| inside.is_none() || figures.value != 0 || figures.growth != 0);
        let key = |figures: &Figures| Reverse((SORTS[self.sort].1(figures), figures.value));
        rows.sort_by(|a, b| key(&a.1).cmp(&key(&b.1)).then_with(|| a.0.cmp(&b.0)));
        rows.truncate(MAX_ROWS);
        self.items = rows.iter().map(|(item, _)| item.clone()).collect();
        let row =
            self.items.iter().position(|item| Some(item) == self.chosen.as_ref()).unwrap_or(0);
        self.table.select(Some(row));

        let below = Constraint::Percentage(if inside.is_some() { 40 } else { 0 });
        let [title, table, frames, keys] = Layout::vertical([
            Constraint::Length(1),
            Constraint::Fill(1),
            below,
            Constraint::Length(1),
        ])
        .areas(frame.area());
        let place =
            inside.map_or(format!("{} traced", rows.len()), |process| process.trace.to_string());
        frame.render_widget(
            format!("memtrace · {} · {place} · by {}", metric.name(), SORTS[self.sort].0).bold(),
            title,
        );
        frame.render_widget(KEYS.dim(), keys);

        let last = if inside.is_some() {
            "FUNCTION ← ITS CALLERS".to_owned()
        } else {
            columns(["RESIDENT", "COST", "FIGURES", "PROCESS"])
        };
        let header = SORTS.iter().map(|sort| Line::from(sort.0.to_uppercase()).right_aligned());
        let cells = rows.iter().map(|(item, figures)| cells(board, item, figures, metric.unit()));
        let widths = [Constraint::Length(14); 3].into_iter().chain([Constraint::Fill(1)]);
        let list =
            Table::new(cells, widths).header(Row::new(header.chain([last.into()])).underlined());
        frame.render_stateful_widget(
            list.column_spacing(2).row_highlight_style(Style::new().reversed()),
            table,
            &mut self.table,
        );
        if let Some(Item::Stack(names)) = self.items.get(row) {
            let lines: Vec<Line<'_>> =
                names.iter().rev().map(|name| printable(name).into()).collect();
            frame.render_widget(
                Paragraph::new(lines).block(Block::new().borders(Borders::TOP).title("its stack")),
                frames,
            );
        }
    }
}

fn columns([resident, cost, accuracy, name]: [&str; 4]) -> String {
    format!("{resident:>10} {cost:>5}  {accuracy:<9}  {name}")
}

fn describe(Process { trace, point, .. }: &Process) -> String {
    let accuracy = match &point.flows {
        flows if flows.skipped_ms > 0 => "bursts",
        _ if trace.blind => "blind",
        flows if !flows.losses.is_empty() => "lossy",
        flows if flows.sample_interval > 0 => "estimated",
        _ => "exact",
    };
    let name = trace.end.map_or(trace.to_string(), |end| format!("{trace} {}", end.reason));
    columns([&bytes(point.levels.resident_bytes), &percent(point.levels.overhead), accuracy, &name])
}

fn cells<'a>(board: &Board, item: &Item, figures: &Figures, unit: Unit) -> Row<'a> {
    let text = match item {
        Item::Process(id) => board.processes.get(id).map(describe).unwrap_or_default(),
        Item::Stack(names) => {
            names.iter().rev().take(6).map(|name| printable(name)).collect::<Vec<_>>().join(" ← ")
        }
    };
    let numbers = [
        unit.format(figures.value.max(0) as u64),
        unit.format_change(figures.change),
        unit.format_change(figures.growth),
    ];
    Row::new(
        numbers.map(|number| Line::from(number).right_aligned()).into_iter().chain([text.into()]),
    )
}
