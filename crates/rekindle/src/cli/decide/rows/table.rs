//! Tables as spreadsheets save them: finds the separator and the header, and then gives each row by column name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::io::{self, Read};

use anyhow::{Result, bail};
use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::record::{Content, Place, Record, is_named};
use super::text::{Lines, MAX_ROW};
use crate::cli::encoding::EncodingArgs;

const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];
/// How much of the start decides the separator and the header.
const SAMPLE_BYTES: usize = 64 << 10;
/// Follows the last line. It is a record of its own unless a quote is still open, which the parser does not report.
const END: u8 = 0;

pub struct Table {
    reader: csv::Reader<Feed>,
    separator: u8,
    encoding: EncodingArgs,
    /// `None` for a column without a name, which is kept only where it has a value.
    columns: Vec<Option<String>>,
}

/// Hands the parser the sample, then one line at a time.
struct Feed {
    lines: Option<Lines>,
    pending: VecDeque<u8>,
    /// Since the last record, which an open quote would make endless.
    unparsed: u64,
    /// What the parser has been given and has not made records of, and how many bytes came before.
    given: Vec<u8>,
    parsed: u64,
}

/// The sample, as one separator cuts it.
struct Cut {
    separator: u8,
    /// The rows that are not empty, by their index among all records, with trimmed cells.
    rows: Vec<(usize, Vec<String>)>,
    /// The most usual number of cells, and how many rows have it.
    width: usize,
    regular_rows: usize,
    /// A space follows every separator, as it does a comma in a sentence.
    looks_like_prose: bool,
}

fn parser<R: Read>(separator: u8, source: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(source)
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.is_empty()).count()
}

/// Whether a row of the sample has bytes that are not of the table's encoding.
fn is_garbled(cells: &[String]) -> bool {
    cells.iter().any(|cell| cell.contains(char::REPLACEMENT_CHARACTER))
}

/// What the column at `index` is called if the header gives it no name.
fn unnamed(index: usize) -> String {
    format!("column {}", index + 1)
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
        let looks_like_prose = sample.windows(2).all(|pair| pair[0] != separator || pair[1] == b' ');
        Self { separator, rows, width, regular_rows, looks_like_prose }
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
            Some(_) => {
                first(&|cells| named(cells) && (filled(cells) > 1 || cells[0].is_empty())).or_else(|| first(&named))
            }
            None => first(&is_full),
        }
    }

    /// Whether a row above `header` could be the header itself, and not just a title.
    fn has_rival(&self, header: usize) -> bool {
        let names = filled(&self.rows[header].1);
        self.rows[..header].iter().any(|(_, cells)| match filled(cells) {
            1 => self.looks_like_prose || (cells[0].is_empty() && names == 2),
            count => count > 2 || names <= 3,
        })
    }
}

impl Table {
    pub fn new(mut lines: Lines, column: Option<&str>) -> Result<Self> {
        let (encoding, mut sample) = (lines.encoding, Vec::new());
        while sample.len() < SAMPLE_BYTES
            && let Some(line) = lines.read()?
        {
            sample.extend(line);
        }
        let mut cuts = SEPARATORS.map(|separator| Cut::new(separator, &sample));
        cuts.sort_by_key(|cut| Reverse((cut.width > 1, cut.regular_rows, cut.width)));
        let headers = || cuts.iter().filter_map(|cut| Some((cut, cut.header(column)?)));
        // A table of one column may have commas in every row.
        let fitting = headers().find(|&(cut, header)| {
            column.is_none() || filled(&cut.rows[header].1) > 1 || cut.rows[header].1.len() == cut.width
        });
        let Some((cut, header)) = fitting.or_else(|| headers().next()) else {
            match (column, cuts[0].header(None)) {
                (_, Some(row)) if is_garbled(&cuts[0].rows[row].1) => bail!(encoding.mismatch()),
                (Some(column), Some(row)) => bail!("no column is named {column:?}; it has {:?}", cuts[0].rows[row].1),
                _ if cuts[0].rows.is_empty() => bail!("it is empty"),
                _ => bail!("no row names all the columns; add a header, or name the text's column with --column"),
            }
        };
        let (index, names) = &cut.rows[header];
        if column.is_none() && cut.has_rival(header) {
            bail!("it is not clear which row is the header; name the text's column with --column");
        }
        if is_garbled(names) {
            bail!(encoding.mismatch());
        }
        let mut seen = HashSet::new();
        let mut all_names =
            names.iter().enumerate().map(|(at, name)| if name.is_empty() { unnamed(at) } else { name.clone() });
        if let Some(name) = all_names.find(|name| !seen.insert(name.clone())) {
            bail!("two columns are named {name:?}; rename one");
        }
        if header > 0 {
            tracing::info!("skipping what stands above the header {names:?}");
        }
        let mut reader = parser(
            cut.separator,
            Feed { lines: Some(lines), pending: sample.into(), unparsed: 0, given: Vec::new(), parsed: 0 },
        );
        reader.byte_records().nth(*index).transpose()?;
        Ok(Self {
            reader,
            separator: cut.separator,
            encoding,
            columns: names.iter().map(|name| (!name.is_empty()).then(|| name.clone())).collect(),
        })
    }

    /// Whether a cell of several lines ends at a quotation mark in the middle of some text, which the parser accepts.
    fn has_stray_quote(&self, raw: &[u8]) -> bool {
        let pieces: Vec<_> = raw.split(|&byte| byte == b'"').skip(1).collect();
        let goes_on = |after: &[u8]| {
            after.iter().find(|&&byte| byte != b' ').is_some_and(|&byte| byte != self.separator && byte != b'\n')
        };
        pieces.as_chunks().0.iter().any(|[quoted, after]| quoted.contains(&b'\n') && goes_on(after))
    }

    /// `raw` is the record as it was written.
    fn value(&self, record: &ByteRecord, raw: &[u8]) -> Result<Value, String> {
        if record.as_slice().contains(&END) {
            return Err("a quotation mark opens a cell and none closes it, so the rest of the file is in it".into());
        }
        if record.as_slice().contains(&b'\n') && self.has_stray_quote(raw) {
            return Err(
                "a quotation mark opens a cell and one in a later line closes it, so those lines are in it".into()
            );
        }
        let cells = record.iter().map(|cell| self.encoding.checked(cell).map(str::trim));
        let cells = cells.collect::<Result<Vec<_>, _>>()?;
        let (count, wanted) = (cells.len(), self.columns.len());
        let named = self.columns.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if count < named || cells.iter().skip(wanted).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "it has {count} cells for {wanted} columns; a cell with a separator in it needs quotes"
            ));
        }
        let field = |(index, (column, cell)): (usize, (&Option<String>, &str))| match column {
            Some(name) => Some((name.clone(), cell.to_owned())),
            None => (!cell.is_empty()).then(|| (unnamed(index), cell.to_owned())),
        };
        Ok(self.columns.iter().zip(cells).enumerate().filter_map(field).collect())
    }
}

impl Iterator for Table {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        let mut record = ByteRecord::new();
        loop {
            let (first_line, start) = (self.reader.position().line(), self.reader.position().byte());
            let Feed { unparsed, given, parsed, .. } = self.reader.get_mut();
            given.drain(..(start - *parsed) as usize);
            (*unparsed, *parsed) = (0, start);
            match self.reader.read_byte_record(&mut record) {
                Err(error) => return Some(Err(anyhow::anyhow!("at or after line {first_line}, {error}"))),
                Ok(more) if !more || record.as_slice() == [END] => return None,
                Ok(_) if record.as_slice().trim_ascii().is_empty() => continue,
                Ok(_) => {}
            }
            // Counted back from its end, since a record's own position lies before the blank lines above it.
            let (cells, end) = (record.as_slice(), self.reader.position());
            let breaks = cells.iter().filter(|&&byte| byte == b'\n').count() + usize::from(!cells.contains(&END));
            let value = self.value(&record, &self.reader.get_ref().given[..(end.byte() - start) as usize]);
            return Some(Ok((Place::Line(end.line() - breaks as u64), value.map(Content::from), end.byte())));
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
        let count = self.pending.read(buffer)?;
        self.unparsed += count as u64;
        self.given.extend(&buffer[..count]);
        Ok(count)
    }
}
