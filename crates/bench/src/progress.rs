//! Progress lines on standard error.

/// Takes the place of the standard macro throughout this crate. That one panics when standard error is full or its
/// reader has gone, which would lose a long run's results for the sake of a progress line.
macro_rules! eprintln {
    ($($argument:tt)+) => {{
        let _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($argument)+)));
    }};
}
