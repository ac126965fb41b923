//! A table whose first column names its rows.

use std::{fmt, iter};

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Table {
    pub headings: Vec<String>,
    /// Each has one cell for each heading.
    pub rows: Vec<Vec<String>>,
}

/// Cells under their headings.
pub(crate) struct Row(Vec<(String, String)>);

impl Row {
    pub fn new(heading: &str, name: impl ToString) -> Self {
        Self(Vec::new()).cell(heading, name)
    }

    pub fn cell(mut self, heading: &str, cell: impl ToString) -> Self {
        self.0.push((heading.to_owned(), cell.to_string()));
        self
    }

    pub fn optional(self, heading: &str, cell: Option<impl ToString>) -> Self {
        cell.into_iter().fold(self, |row, cell| row.cell(heading, cell))
    }

    /// A figure with so many decimals.
    pub fn number(self, heading: &str, figure: f64, decimals: usize) -> Self {
        self.cell(heading, format!("{figure:.decimals$}"))
    }

    pub fn percent(self, heading: &str, share: Option<f64>) -> Self {
        self.optional(heading, share.map(|share| format!("{:.0}%", 100.0 * share)))
    }
}

impl Table {
    /// Has the columns that any of the `rows` has, each after the one that precedes it there.
    pub(crate) fn of(rows: impl IntoIterator<Item = Row>) -> Self {
        let (rows, mut headings) = (Vec::from_iter(rows), Vec::<String>::new());
        for row in &rows {
            let mut next = 0;
            for (heading, _) in &row.0 {
                let known = headings.iter().position(|other| other == heading);
                if known.is_none() {
                    headings.insert(next, heading.clone());
                }
                next = known.unwrap_or(next) + 1;
            }
        }
        let cells = |row: &Row| {
            let cell = |heading: &String| row.0.iter().find(|cell| cell.0 == *heading).map(|cell| cell.1.clone());
            headings.iter().map(|heading| cell(heading).unwrap_or_default()).collect()
        };
        Self { rows: rows.iter().map(cells).collect(), headings }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = || iter::once(&self.headings).chain(&self.rows);
        let width = |column: usize| lines().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
        for cells in lines() {
            let mut line = format!("{:<1$}", cells[0], width(0));
            for (column, cell) in cells.iter().enumerate().skip(1) {
                line += &format!("  {cell:>0$}", width(column));
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
