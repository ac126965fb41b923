//! Which of a matrix's panels each task of a product takes, and in what slabs. Every thread gets equally many groups.

use std::ops::Range;

/// The most panels that lie side by side in a group. A tile of inputs is fetched once for all of them.
const ADJACENT_PANELS: usize = 4;
/// The most panels in a group that is read front to back. Memory idles between two tasks, so they are long.
const SEQUENTIAL_PANELS: usize = 16;
/// The places that take turns when a thread interleaves them. Six serve a twentieth faster than four.
pub const INTERLEAVED_STREAMS: usize = 6;

#[derive(Clone, Copy)]
pub struct Groups {
    panels: usize,
    pub count: usize,
    shape: Shape,
}

#[derive(Clone, Copy)]
enum Shape {
    Adjacent { grain: usize },
    Spread { threads: usize },
}

/// `count` panels from `first` on, `step` apart.
#[derive(Clone, Copy)]
pub struct Group {
    pub first: usize,
    pub count: usize,
    pub step: usize,
    /// The panels of the stack before this group's matrix.
    earlier: usize,
}

impl Groups {
    /// For products that are bound by arithmetic. Groups are whole multiples of `grain` panels, as is the matrix.
    pub fn adjacent(panels: usize, grain: usize, threads: usize) -> Self {
        Self::of_at_most(ADJACENT_PANELS, panels, grain, threads)
    }

    /// For products that are bound by memory, and read their panels one after another.
    pub fn sequential(panels: usize, grain: usize, threads: usize) -> Self {
        Self::of_at_most(SEQUENTIAL_PANELS, panels, grain, threads)
    }

    fn of_at_most(size: usize, panels: usize, grain: usize, threads: usize) -> Self {
        let count = panels.div_ceil(size).next_multiple_of(threads).min(panels / grain);
        Self { panels, count, shape: Shape::Adjacent { grain } }
    }

    /// For products that are bound by memory. Each of a group's panels follows one of the group before, so that a
    /// thread reads so many long `streams`, which the processor's own prefetcher keeps up with.
    pub fn spread(panels: usize, streams: usize, threads: usize) -> Self {
        let threads = threads.min(panels);
        Self { panels, count: threads * panels.div_ceil(threads).div_ceil(streams), shape: Shape::Spread { threads } }
    }

    /// The group at `index`, in this `matrix` of a stack.
    pub fn get(self, matrix: usize, index: usize) -> Group {
        let earlier = matrix * self.panels;
        match self.shape {
            Shape::Adjacent { grain } => {
                let grains = part(self.panels / grain, self.count, index);
                Group { first: earlier + grains.start * grain, count: grains.len() * grain, step: 1, earlier }
            }
            Shape::Spread { threads } => {
                let step = self.count / threads;
                let share = part(self.panels, threads, index / step);
                let first = share.start + index % step;
                Group { first: earlier + first, count: (share.end - first).div_ceil(step), step, earlier }
            }
        }
    }
}

impl Group {
    /// Cuts a row's `sums` into those of adjacent panels, each with the first of its outputs.
    pub fn runs(self, sums: &mut [f32], panel_width: usize) -> impl Iterator<Item = (usize, &mut [f32])> {
        let panels = if self.step == 1 { self.count } else { 1 };
        ((self.first - self.earlier) * panel_width..)
            .step_by(self.step * panel_width)
            .zip(sums.chunks_mut(panels * panel_width))
    }
}

/// The part at `index`, when `0..total` is cut into `parts` as evenly as possible.
pub fn part(total: usize, parts: usize, index: usize) -> Range<usize> {
    index * total / parts..(index + 1) * total / parts
}

/// The length of the fewest slabs that cover `blocks` evenly, and have at most `longest` each.
pub fn even_slab(blocks: usize, longest: usize) -> usize {
    blocks.div_ceil(blocks.div_ceil(longest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_panel_is_in_one_group_and_no_group_is_empty() {
        for (panels, threads) in (1..150).flat_map(|panels| [1, 2, 3, 7, 64].map(|threads| (panels, threads))) {
            for groups in [
                Groups::adjacent(2 * panels, 2, threads),
                Groups::sequential(2 * panels, 2, threads),
                Groups::spread(panels, 2, threads),
                Groups::spread(panels, INTERLEAVED_STREAMS, threads),
            ] {
                let all = Vec::from_iter((0..groups.count).map(|index| groups.get(0, index)));
                assert!(all.iter().all(|group| group.count > 0));
                let members = |group: &Group| (group.first..).step_by(group.step).take(group.count);
                let mut taken = Vec::from_iter(all.iter().flat_map(members));
                taken.sort_unstable();
                assert_eq!(taken, Vec::from_iter(0..groups.panels), "{threads} threads");
            }
        }
    }
}
