//! What all charts share: the page, the colours and the legend.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const WIDTH: u32 = 920;
const LEGEND_STEP: i32 = 135;
pub(super) const FONT: (&str, u32) = ("sans-serif", 16);
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];

type Page<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub trait Chart {
    fn svg(&self) -> Result<String>;
}

pub(super) fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

pub(super) fn label(page: &Page, text: &str, anchor: HPos, at: (i32, i32)) -> Result<()> {
    Ok(page.draw_text(text, &TextStyle::from(FONT).pos(Pos::new(anchor, VPos::Center)), at)?)
}

/// A page with `plot` on it, under a legend of the series' `names` that starts at `left`.
pub(super) fn draw<'a>(
    height: u32,
    left: i32,
    names: impl Iterator<Item = &'a str>,
    plot: impl FnOnce(&Page) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    // The plot may be shown on a dark page.
    page.fill(&WHITE)?;
    for (series, name) in names.enumerate() {
        let x = left + LEGEND_STEP * series as i32;
        page.draw(&Rectangle::new([(x, 6), (x + 14, 20)], colour(series).filled()))?;
        label(&page, name, HPos::Left, (x + 20, 13))?;
    }
    plot(&page)?;
    page.present()?;
    drop(page);
    Ok(svg)
}
