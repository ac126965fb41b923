//! A drafted token, as the selector draws it and the sampler tests it.

pub const CANDIDATES: usize = 32;
/// A probability is a whole number of these, so it is exact in f32 and a row's sum is exactly 1.
pub const TICKETS: u32 = 1 << 24;

/// A token, and the distribution that it was drawn from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Drawn {
    pub token: u32,
    /// Rising.
    pub candidates: [u32; CANDIDATES],
    /// All zero at temperature 0.
    pub tickets: [u32; CANDIDATES],
}

impl Drawn {
    pub fn probability(&self, token: u32) -> f64 {
        self.candidates.binary_search(&token).map_or(0.0, |index| f64::from(self.tickets[index]) / f64::from(TICKETS))
    }
}
