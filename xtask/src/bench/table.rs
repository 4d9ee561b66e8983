//! The figures of a benchmark, as a table in Markdown and as JSON.

use std::fmt;

use serde_json::{Map, Value, json};

/// The figures of several runs, in order. Shown as the median, with the least and the greatest.
#[derive(Clone, Default)]
pub(super) struct Spread(Vec<f64>);

impl Spread {
    pub(super) fn of(figure: f64) -> Self {
        Self(vec![figure])
    }

    pub(super) fn add(&mut self, figure: f64) {
        self.0.push(figure);
    }

    fn sorted(&self) -> Vec<f64> {
        let mut figures = self.0.clone();
        figures.sort_by(f64::total_cmp);
        figures
    }

    pub(super) fn median(&self) -> f64 {
        let sorted = self.sorted();
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }
}

impl FromIterator<f64> for Spread {
    fn from_iter<T: IntoIterator<Item = f64>>(figures: T) -> Self {
        Self(figures.into_iter().collect())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sorted = self.sorted();
        let (Some(least), Some(greatest)) = (sorted.first(), sorted.last()) else { return Ok(()) };
        let median = self.median();
        // A count has no fraction, and a slowdown of a few percent needs a third digit.
        let digits = match sorted.iter().all(|figure| figure.fract() == 0.0) {
            true => 0,
            false if (0.9..1.2).contains(&median) => 3,
            false => [100.0, 10.0].into_iter().filter(|&limit| median.abs() < limit).count(),
        };
        write!(f, "{median:.digits$}")?;
        if sorted.len() > 1 {
            write!(f, " ({least:.digits$}–{greatest:.digits$})")
        } else {
            Ok(())
        }
    }
}

/// A table prints each row as it gets it, since a benchmark takes long.
pub(super) struct Table {
    title: &'static str,
    columns: Vec<&'static str>,
    rows: Vec<(String, Vec<Spread>)>,
}

impl Table {
    pub(super) fn new(title: &'static str, columns: &[&'static str]) -> Self {
        println!("\n| {title} | {} |\n|---|{}", columns.join(" | "), "---|".repeat(columns.len()));
        Self { title, columns: columns.to_vec(), rows: Vec::new() }
    }

    pub(super) fn add(&mut self, name: &str, cells: &[Spread]) {
        let texts: Vec<String> = cells.iter().map(Spread::to_string).collect();
        println!("| {name} | {} |", texts.join(" | "));
        self.rows.push((name.to_owned(), cells.to_vec()));
    }

    /// The table with the figure of every run.
    pub(super) fn to_json(&self) -> Value {
        let row = |(name, cells): &(String, Vec<Spread>)| {
            let cell = |(column, cell): (&&str, &Spread)| ((*column).to_owned(), json!(cell.0));
            let figures: Map<_, _> = self.columns.iter().zip(cells).map(cell).collect();
            json!({ "name": name, "figures": figures })
        };
        json!({ "title": self.title, "rows": Vec::from_iter(self.rows.iter().map(row)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_has_the_median_and_json_has_every_run() {
        let cells = [Spread(vec![1.03, 1.01, 1.0204]), Spread::of(23.0), Spread::default()];
        assert_eq!(cells.each_ref().map(Spread::to_string), ["1.020 (1.010–1.030)", "23", ""]);
        let mut table = Table::new("Slowdown", &["a", "b", "c"]);
        table.add("gate", &cells);
        let figures = json!({ "a": [1.03, 1.01, 1.0204], "b": [23.0], "c": [] });
        assert_eq!(
            table.to_json(),
            json!({ "title": "Slowdown", "rows": [{ "name": "gate", "figures": figures }] })
        );
    }
}
