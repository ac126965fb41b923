//! Cuts jobs into tasks. Those of products are a band of rows times a group of panels each.

use std::ops::Range;

use super::buffers::Operand;
use super::groups::{Group, Groups, part};
use super::thread_pool::ThreadPool;

/// About so many values make a task that only passes over them. That takes a few microseconds, and less would not repay
/// telling another thread.
pub const TASK_VALUES: usize = 8192;

/// For a job that passes over rows of `width` values.
pub fn rows_per_task(width: usize) -> usize {
    (TASK_VALUES / width.max(1)).max(1)
}

/// Calls `job` with the rows of each of `tiles` and some of its blocks, until all have had their turn. Wide tiles are
/// cut into parts, and narrow ones share a task.
pub fn run_tile_parts(
    pool: &mut ThreadPool,
    tiles: &[Range<usize>],
    [blocks, block_values]: [usize; 2],
    job: impl Fn(&Range<usize>, Range<usize>) + Sync,
) {
    let tile_values = tiles.iter().map(Range::len).max().unwrap_or(0) * blocks * block_values;
    let parts = (tile_values / TASK_VALUES).clamp(1, blocks);
    pool.run_rows(tiles.len() * parts, rows_per_task(tile_values), |index, _| {
        job(&tiles[index / parts], part(blocks, parts, index % parts));
    });
}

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
            let threads = threads.div_ceil(assignments.len());
            let groups = groups(rows, threads);
            // A matrix with fewer groups than threads has its rows shared out too.
            let bands = rows.div_ceil(band_rows).max(rows.div_ceil(tile_rows).min(threads.div_ceil(groups.count)));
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
