//! What a group's layers need of the tokens before a position, and so where a sequence can resume.

use std::ops::Range;

use rekindle_kernels::PAGE_TOKENS;

/// A window is kept after every so many windows of a long text, so one in this many of its pages is stored.
const WINDOWS_PER_INTERVAL: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GroupKind {
    /// Needs every page, and keeps every page. It can resume at any token.
    Full,
    /// Needs the pages of so many tokens, the one that is being computed included. It can resume where those were kept:
    /// computing them again would take the window before them, and so on for each layer.
    Window(usize),
    /// Needs the recurrent state of so many `layers`, a page for each. It can resume where a snapshot was taken.
    State { layers: usize },
}

impl GroupKind {
    pub fn of(window: Option<usize>) -> Self {
        window.map_or(Self::Full, Self::Window)
    }

    pub fn is_window(self) -> bool {
        matches!(self, Self::Window(_))
    }

    /// The pages of a state or a snapshot, if it is a group of those.
    pub fn state_layers(self) -> Option<usize> {
        if let Self::State { layers } = self { Some(layers) } else { None }
    }

    /// The depths of the pages that must hold the tokens before `position`, for the sequence to go on from there.
    pub fn pages_before(self, position: usize) -> Range<usize> {
        let first = match self {
            Self::Full => 0,
            Self::Window(window) => position.saturating_sub(window - 1) / PAGE_TOKENS,
            Self::State { .. } => return 0..0,
        };
        first..position.div_ceil(PAGE_TOKENS)
    }

    /// The most pages that a sequence of so many `pages` needs at once, to go on token by token. A state counts
    /// twice, since it starts as a copy of a snapshot.
    pub(crate) fn pages_held(self, pages: usize) -> usize {
        match self {
            Self::Full => pages,
            Self::Window(window) => pages.min(window.div_ceil(PAGE_TOKENS) + 1),
            Self::State { layers } => 2 * layers,
        }
    }

    /// Whether the page at `depth` lies in one of the windows that are kept at intervals.
    pub(crate) fn is_in_interval_window(self, depth: usize) -> bool {
        let Self::Window(window) = self else { return false };
        let interval = WINDOWS_PER_INTERVAL * window.div_ceil(PAGE_TOKENS);
        self.pages_before((depth + 1).next_multiple_of(interval) * PAGE_TOKENS).contains(&depth)
    }
}

/// How far a sequence's start is cached.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Reach {
    /// The tokens that all full groups have.
    pub full: usize,
    /// The last position among those at which the other groups can resume too.
    pub resumable: usize,
}

/// The last position in `floor..=end` that has a snapshot, and before which every one of the `windows` is whole, or
/// else `floor`. `last_snapshot(end)` is the last position up to `end` at which the state can resume.
/// `matching(index, depth)` says with how many of the sequence's tokens a page of that window group starts.
pub(crate) fn last_resumable(
    windows: &[GroupKind],
    floor: usize,
    mut end: usize,
    mut last_snapshot: impl FnMut(usize) -> usize,
    mut matching: impl FnMut(usize, usize) -> usize,
) -> usize {
    while end > floor {
        end = last_snapshot(end);
        // From each window's start, since a page that is missing there rules out a whole window of positions.
        let needed =
            windows.iter().enumerate().flat_map(|(index, kind)| kind.pages_before(end).map(move |at| (index, at)));
        let mut lacks = needed.filter_map(|(index, depth)| {
            let reached = depth * PAGE_TOKENS + matching(index, depth);
            (reached < end.min((depth + 1) * PAGE_TOKENS)).then_some(reached)
        });
        match lacks.next() {
            Some(reached) => end = reached,
            None => return end.max(floor),
        }
    }
    floor
}
