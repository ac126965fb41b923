//! Routes a step's rows, and sorts them by expert.

use super::router::{Route, Router};
use crate::ExpertShape;
use crate::Result;
use crate::cpu::buffers::Floats;
use crate::cpu::kernel::Kernel;
use crate::cpu::memory::Region;
use crate::cpu::tasks::{Assignment, rows_per_task};
use crate::cpu::thread_pool::ThreadPool;

/// Ranking a logit takes about as long as passing over so many values.
const VALUES_PER_LOGIT: usize = 8;

/// The routes of one layer's rows.
pub struct Routing {
    shape: ExpertShape,
    /// `top_k` for each row.
    routes: Region,
    /// For each expert, its number of rows, and then its next free place.
    counters: Vec<usize>,
    /// The places of each expert that has rows.
    pub assignments: Vec<Assignment>,
    /// For each place, its row and its expert. Those between two experts' places are unused.
    pub rows: Vec<usize>,
    pub experts: Vec<usize>,
}

impl Routing {
    pub fn new(rows: usize, shape: ExpertShape) -> Result<Self> {
        let routes = Region::new(rows.saturating_mul(shape.top_k * size_of::<Route>()), "activations")?;
        Ok(Self {
            shape,
            routes,
            counters: vec![0; shape.count],
            assignments: Vec::new(),
            rows: Vec::new(),
            experts: Vec::new(),
        })
    }

    /// The most places that `rows` rows take, when each expert's start a tile.
    pub fn most_places(rows: usize, shape: ExpertShape, tile_rows: usize) -> usize {
        let routes = rows.saturating_mul(shape.top_k);
        routes.saturating_add(shape.count.min(routes) * (tile_rows - 1))
    }

    pub fn of(&self, row: usize) -> &[Route] {
        self.routes.get(row * self.shape.top_k..(row + 1) * self.shape.top_k)
    }

    pub fn route(&mut self, kernel: &dyn Kernel, pool: &mut ThreadPool, router: &Router, logits: &Floats) {
        let ExpertShape { count, top_k, .. } = self.shape;
        assert_eq!(logits.width, count, "the router has another width");
        pool.run_rows(logits.rows, rows_per_task(VALUES_PER_LOGIT * count), |row, scratch| {
            // SAFETY: each row is visited once.
            router
                .route(kernel, logits.row(row), scratch, unsafe { self.routes.claim(row * top_k..(row + 1) * top_k) });
        });

        let routes: &mut [Route] = self.routes.get_mut(0..logits.rows * top_k);
        self.counters.fill(0);
        routes.iter().for_each(|route| self.counters[route.expert as usize] += 1);
        self.assignments.clear();
        self.experts.clear();
        for (expert, counter) in self.counters.iter_mut().enumerate().filter(|(_, rows)| **rows > 0) {
            let first = self.experts.len().next_multiple_of(kernel.layout().tile_rows);
            let rows = first..first + std::mem::replace(counter, first);
            self.experts.resize(rows.end, expert);
            self.assignments.push(Assignment { matrix: expert, rows });
        }
        self.rows.resize(self.experts.len(), 0);
        for (row, routes) in routes.chunks_exact_mut(top_k).enumerate() {
            for route in routes {
                let place = &mut self.counters[route.expert as usize];
                (route.place, self.rows[*place]) = (*place as u32, row);
                *place += 1;
            }
        }
    }
}
