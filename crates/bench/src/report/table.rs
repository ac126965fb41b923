//! A table whose first column names its rows.

use std::{fmt, iter};

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Table {
    pub headings: Vec<String>,
    /// Each has one cell for each heading.
    pub rows: Vec<Vec<String>>,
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
