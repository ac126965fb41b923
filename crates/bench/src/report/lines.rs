//! Lines on two logarithmic axes, for times that span orders of magnitude.

use anyhow::Result;
use plotters::prelude::*;

use super::chart::{Chart, FONT, colour, draw};

const HEIGHT: u32 = 460;
/// The width of the vertical axis.
const LEFT: i32 = 90;

pub struct Lines {
    pub x_axis: &'static str,
    pub y_axis: &'static str,
    /// The first has a point at every x, and these are the axis' ticks.
    pub lines: Vec<Line>,
}

pub struct Line {
    pub name: String,
    /// Above zero, in order of x.
    pub points: Vec<(f64, f64)>,
}

impl Chart for Lines {
    fn svg(&self) -> Result<String> {
        let extent = |axis: fn(&(f64, f64)) -> f64| {
            let values = || self.lines.iter().flat_map(|line| &line.points).map(axis);
            (values().fold(f64::INFINITY, f64::min), values().fold(0.0, f64::max))
        };
        let ((left, right), (bottom, top)) = (extent(|point| point.0), extent(|point| point.1));
        let ticks = self.lines[0].points.iter().map(|point| point.0).collect();
        let across = (left / 1.2..right * 1.2).log_scale().with_key_points(ticks);
        let decades = bottom.log10().floor() as i32..=top.log10().floor() as i32 + 1;
        let decades: Vec<f64> = decades.map(|exponent| 10_f64.powi(exponent)).collect();
        let up = (decades[0]..decades[decades.len() - 1]).log_scale().with_key_points(decades);

        draw(HEIGHT, LEFT, self.lines.iter().map(|line| line.name.as_str()), |page| {
            let mut plot = ChartBuilder::on(page)
                .margin_top(40)
                .margin_right(20)
                .x_label_area_size(50)
                .y_label_area_size(LEFT)
                .build_cartesian_2d(across, up)?;
            plot.configure_mesh()
                .label_style(FONT)
                .x_label_formatter(&f64::to_string)
                .y_label_formatter(&f64::to_string)
                .x_desc(self.x_axis)
                .y_desc(self.y_axis)
                .draw()?;
            for (index, line) in self.lines.iter().enumerate() {
                let style = colour(index).filled().stroke_width(2);
                plot.draw_series(LineSeries::new(line.points.iter().copied(), style).point_size(4))?;
            }
            Ok(())
        })
    }
}
