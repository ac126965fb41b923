//! Groups of labelled horizontal bars.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::chart::{Chart, FONT, colour, draw, label};

const BAR_HEIGHT: u32 = 20;
/// Enough for the average character of a group's name, in pixels.
const CHARACTER_WIDTH: usize = 8;

pub struct Bars {
    /// What a bar's length means.
    pub axis: &'static str,
    /// The axis reaches at least this far.
    pub full_scale: f64,
    pub groups: Vec<String>,
    pub series: Vec<Series>,
}

pub struct Series {
    pub name: String,
    /// For each group, the length of the bar and the text beside it.
    pub bars: Vec<Option<(f64, String)>>,
}

impl Chart for Bars {
    fn svg(&self) -> Result<String> {
        // Rows count down from 0: each group has one for each of its bars, and a blank one.
        let rows = self.groups.len() + self.series.iter().flat_map(|series| series.bars.iter().flatten()).count();
        let lengths = self.series.iter().flat_map(|series| series.bars.iter().flatten()).map(|bar| bar.0);
        let end = lengths.map(|length| 1.25 * length).fold(self.full_scale, f64::max);
        let names = self.series.iter().map(|series| series.name.as_str());
        let longest_name = self.groups.iter().map(|name| name.chars().count()).max().unwrap_or(0);
        let left = (CHARACTER_WIDTH * longest_name + 30) as i32;

        draw(rows as u32 * BAR_HEIGHT + 100, left, names, |page| {
            let mut plot = ChartBuilder::on(page)
                .margin(20)
                .margin_top(30)
                .margin_left(left)
                .x_label_area_size(50)
                .build_cartesian_2d(0.0..end, -(rows as f64)..0.0)?;
            plot.configure_mesh()
                .disable_y_mesh()
                .max_light_lines(0)
                .label_style(FONT)
                // In f32, three steps of 0.2 print as 0.6.
                .x_label_formatter(&|&tick| (tick as f32).to_string())
                .x_desc(self.axis)
                .draw()?;

            let mut above = 0.0;
            for (group, name) in self.groups.iter().enumerate() {
                let bars = self.series.iter().enumerate();
                let bars =
                    Vec::from_iter(bars.filter_map(|(index, series)| Some((index, series.bars.get(group)?.as_ref()?))));
                let (x, y) = plot.backend_coord(&(0.0, above - (bars.len() + 1) as f64 / 2.0));
                label(page, name, HPos::Right, (x - 10, y))?;
                for (index, (length, text)) in bars {
                    above -= 1.0;
                    let corners = [(0.0, above + 0.45), (*length, above - 0.45)];
                    plot.draw_series([Rectangle::new(corners, colour(index).filled())])?;
                    let (x, y) = plot.backend_coord(&(*length, above));
                    label(page, text, HPos::Left, (x + 6, y))?;
                }
                above -= 1.0;
            }
            Ok(())
        })
    }
}
