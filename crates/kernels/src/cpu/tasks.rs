//! Cuts the products of one job into tasks: a band of rows times a group of panels each.

use std::ops::Range;

use super::buffers::Operand;
use super::groups::{Group, Groups, part};

/// Takes a row, the first of some of its matrix's outputs, and their sums.
pub type Finish<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

/// The rows that one matrix of a stack is multiplied with. They start a tile of their operand.
#[derive(Clone)]
pub struct Assignment {
    pub matrix: usize,
    pub rows: Range<usize>,
}

/// The inputs of the products that share a job.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub operand: &'a Operand,
    /// Their rows rise, and none is in two.
    pub assignments: &'a [Assignment],
    /// If set, the product first fills the assigned rows of `operand` from this one, in the form that it reads. The
    /// list has the source of each row.
    pub gathered_from: Option<(&'a Operand, &'a [usize])>,
}

impl Inputs<'_> {
    /// The assigned rows, in tiles.
    pub fn tiles(&self, tile_rows: usize) -> Vec<Range<usize>> {
        assert!(self.assignments.is_sorted_by(|a, b| a.rows.end <= b.rows.start), "a row is assigned twice");
        let tiles = |&Assignment { rows: Range { start, end }, .. }: &Assignment| {
            (start..end).step_by(tile_rows).map(move |first| first..end.min(first + tile_rows))
        };
        self.assignments.iter().flat_map(tiles).collect()
    }
}

pub struct Task {
    pub matrix: usize,
    pub rows: Range<usize>,
    /// Its panels count from the first of the stack.
    pub group: Group,
}

pub struct Tasks<'a> {
    products: Vec<Product<'a>>,
    tile_rows: usize,
    pub count: usize,
}

struct Product<'a> {
    assignment: &'a Assignment,
    first_task: usize,
    bands: usize,
    groups: Groups,
}

impl<'a> Tasks<'a> {
    /// `groups` takes a product's rows, and the threads that share it. With many products, each thread has its own.
    pub fn new(
        assignments: &'a [Assignment],
        [tile_rows, band_rows]: [usize; 2],
        threads: usize,
        groups: impl Fn(usize, usize) -> Groups,
    ) -> Self {
        assert!(assignments.is_sorted_by(|a, b| a.rows.end <= b.rows.start), "a row is assigned twice");
        let mut count = 0;
        let products = assignments.iter().map(|assignment| {
            let (rows, first_task) = (assignment.rows.len(), count);
            let (bands, groups) = (rows.div_ceil(band_rows), groups(rows, threads.div_ceil(assignments.len())));
            count += bands * groups.count;
            Product { assignment, first_task, bands, groups }
        });
        Self { products: products.collect(), tile_rows, count }
    }

    /// The task at `index`, and the one that its thread probably runs next.
    pub fn with_next(&self, index: usize) -> (Task, Option<Task>) {
        (self.get(index), (index + 1 < self.count).then(|| self.get(index + 1)))
    }

    fn get(&self, index: usize) -> Task {
        let Product { assignment: Assignment { matrix, rows }, first_task, bands, groups } =
            &self.products[self.products.partition_point(|product| product.first_task <= index) - 1];
        let index = index - first_task;
        let tiles = part(rows.len().div_ceil(self.tile_rows), *bands, index / groups.count);
        let [start, end] = [tiles.start, tiles.end].map(|tile| rows.end.min(rows.start + tile * self.tile_rows));
        Task { matrix: *matrix, rows: start..end, group: groups.get(*matrix, index % groups.count) }
    }
}
