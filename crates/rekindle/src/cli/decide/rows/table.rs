//! Tables as spreadsheets save them: finds the separator and the header, and then gives each row by column name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};

use anyhow::{Result, bail};
use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::text::{Lines, MAX_ROW, NOT_UTF8};
use super::{Place, Record, is_named};

const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];
/// How much of the start decides the separator and the header.
const SAMPLE_BYTES: usize = 64 << 10;
/// Follows the last line. It is a record of its own unless a quote is still open, which the parser does not report.
const END: u8 = 0;

pub struct Table {
    reader: csv::Reader<Feed>,
    /// `None` for a column without a name, which is kept only where it has a value.
    columns: Vec<Option<String>>,
}

/// Hands the parser the sample, then one line at a time.
struct Feed {
    lines: Option<Lines>,
    pending: VecDeque<u8>,
    /// Since the last record, which an open quote would make endless.
    unparsed: u64,
}

/// The sample, as one separator cuts it.
struct Cut {
    separator: u8,
    /// The rows that are not empty, by their index among all records, with trimmed cells.
    rows: Vec<(usize, Vec<String>)>,
    /// The most usual number of cells, and how many rows have it.
    width: usize,
    regular_rows: usize,
}

fn parser<R: Read>(separator: u8, source: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(source)
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.is_empty()).count()
}

impl Cut {
    fn new(separator: u8, sample: &[u8]) -> Self {
        let cells =
            |record: ByteRecord| record.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect();
        let rows = parser(separator, sample).into_byte_records().flatten().map(cells).enumerate();
        let rows: Vec<(usize, Vec<String>)> = rows.filter(|(_, cells): &(_, Vec<_>)| filled(cells) > 0).collect();
        let mut widths = BTreeMap::new();
        rows.iter().for_each(|(_, cells)| *widths.entry(cells.len()).or_insert(0) += 1);
        let (width, regular_rows) = widths.into_iter().max_by_key(|&(_, rows)| rows).unwrap_or_default();
        Self { separator, rows, width, regular_rows }
    }

    /// The first row that names `column`, or without one the first that is as full as the table is wide. Spreadsheets
    /// pad a title with empty cells, and an index column has no name.
    fn header(&self, column: Option<&str>) -> Option<usize> {
        let has_values =
            |column: &usize| self.rows.iter().any(|(_, cells)| cells.get(*column).is_some_and(|c| !c.is_empty()));
        let used = (0..self.width).filter(has_values).count();
        let is_full = |cells: &[String]| filled(cells) + usize::from(cells[0].is_empty() && used > 2) >= used;
        let named = |cells: &[String]| column.is_some_and(|column| cells.iter().any(|cell| is_named(cell, column)));
        let first = |is_header: &dyn Fn(&[String]) -> bool| self.rows.iter().position(|(_, cells)| is_header(cells));
        match column {
            Some(_) => first(&|cells| named(cells) && filled(cells) > 1).or_else(|| first(&named)),
            None => first(&is_full),
        }
    }
}

impl Table {
    pub fn new(mut lines: Lines, column: Option<&str>) -> Result<Self> {
        let mut sample = Vec::new();
        while sample.len() < SAMPLE_BYTES
            && let Some(line) = lines.read()?
        {
            sample.extend(line);
        }
        let mut cuts = SEPARATORS.map(|separator| Cut::new(separator, &sample));
        cuts.sort_by_key(|cut| Reverse((cut.width > 1, cut.regular_rows, cut.width)));
        let Some((cut, header)) = cuts.iter().find_map(|cut| Some((cut, cut.header(column)?))) else {
            match (column, cuts[0].header(None)) {
                (Some(column), Some(row)) => bail!("no column is named {column:?}; it has {:?}", cuts[0].rows[row].1),
                _ if cuts[0].rows.is_empty() => bail!("it is empty"),
                _ => bail!("no row names all the columns; add a header, or name the text's column with --column"),
            }
        };
        let (index, names) = &cut.rows[header];
        if column.is_none() && cut.rows[..header].iter().any(|(_, cells)| filled(cells) > 2) {
            bail!("it is not clear which row is the header; name the text's column with --column");
        }
        if names.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
            bail!(NOT_UTF8);
        }
        if let Some((_, name)) =
            names.iter().enumerate().find(|(at, name)| !name.is_empty() && names[..*at].contains(name))
        {
            bail!("two columns are named {name:?}; rename one");
        }
        if header > 0 {
            tracing::info!("skipping what stands above the header {names:?}");
        }
        let mut reader = parser(cut.separator, Feed { lines: Some(lines), pending: sample.into(), unparsed: 0 });
        reader.byte_records().nth(*index).transpose()?;
        Ok(Self { reader, columns: names.iter().map(|name| (!name.is_empty()).then(|| name.clone())).collect() })
    }

    fn value(&self, record: &ByteRecord) -> Result<Value, String> {
        if record.as_slice().contains(&END) {
            return Err("a quotation mark opens a cell and none closes it, so the rest of the file is in it".into());
        }
        let cells = record.iter().map(|cell| str::from_utf8(cell).map(str::trim));
        let cells = cells.collect::<Result<Vec<_>, _>>().map_err(|_| NOT_UTF8)?;
        let (count, wanted) = (cells.len(), self.columns.len());
        let named = self.columns.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if count < named || cells.iter().skip(wanted).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "it has {count} cells for {wanted} columns; a cell with a separator in it needs quotes"
            ));
        }
        let field = |(index, (column, cell)): (usize, (&Option<String>, &str))| match column {
            Some(name) => Some((name.clone(), cell.to_owned())),
            None => (!cell.is_empty()).then(|| (format!("column {}", index + 1), cell.to_owned())),
        };
        Ok(self.columns.iter().zip(cells).enumerate().filter_map(field).collect())
    }
}

impl Iterator for Table {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        let mut record = ByteRecord::new();
        loop {
            self.reader.get_mut().unparsed = 0;
            let first_line = self.reader.position().line();
            match self.reader.read_byte_record(&mut record) {
                Err(error) => return Some(Err(anyhow::anyhow!("at or after line {first_line}, {error}"))),
                Ok(more) if !more || record.as_slice() == [END] => return None,
                Ok(_) if record.as_slice().trim_ascii().is_empty() => continue,
                Ok(_) => {}
            }
            // Counted back from its end, since a record's own position lies before the blank lines above it.
            let (cells, end) = (record.as_slice(), self.reader.position());
            let breaks = cells.iter().filter(|&&byte| byte == b'\n').count() + usize::from(!cells.contains(&END));
            return Some(Ok((Place::Line(end.line() - breaks as u64), self.value(&record), end.byte())));
        }
    }
}

impl Read for Feed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unparsed > MAX_ROW.as_u64() {
            return Err(io::Error::other(format!("a row is longer than {MAX_ROW}; is a quotation mark left open?")));
        }
        if self.pending.is_empty()
            && let Some(lines) = &mut self.lines
        {
            let line = lines.read().map_err(io::Error::other)?;
            self.lines.take_if(|_| line.is_none());
            self.pending = line.unwrap_or(vec![END]).into();
        }
        self.pending.read(buffer).inspect(|&count| self.unparsed += count as u64)
    }
}
