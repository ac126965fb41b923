//! Labelled points of a share against bytes, in panels one below another.

use anyhow::Result;
use bytesize::ByteSize;
use plotters::prelude::*;

use super::chart::{Chart, FONT, colour, draw};

const PANEL_HEIGHT: u32 = 420;
const LEGEND_HEIGHT: u32 = 30;
/// The width of the vertical axis.
const LEFT: i32 = 70;
const LABEL_WIDTH: i32 = 24;
const LABEL_HEIGHT: i32 = 12;

pub struct Scatter {
    pub x_axis: &'static str,
    pub y_axis: &'static str,
    pub series: &'static [&'static str],
    pub panels: Vec<Panel>,
}

pub struct Panel {
    pub title: String,
    pub points: Vec<Point>,
}

pub struct Point {
    pub series: usize,
    /// Bytes above zero, and a share from 0 to 1.
    pub at: (f64, f64),
    pub label: String,
}

impl Chart for Scatter {
    fn svg(&self) -> Result<String> {
        let decades = self.panels.iter().flat_map(|panel| &panel.points).map(|point| point.at.0.log10() as i32);
        let decades = decades.clone().min().unwrap_or(0)..=decades.max().unwrap_or(0) + 1;
        let ticks: Vec<f64> = decades.map(|exponent| 10_f64.powi(exponent)).collect();
        let height = LEGEND_HEIGHT + PANEL_HEIGHT * self.panels.len() as u32;

        draw(height, LEFT, self.series.iter().copied(), |page| {
            let areas = page.margin(LEGEND_HEIGHT, 0, 0, 0).split_evenly((self.panels.len(), 1));
            for (area, panel) in areas.iter().zip(&self.panels) {
                let across = (ticks[0]..ticks[ticks.len() - 1]).log_scale().with_key_points(ticks.clone());
                let mut plot = ChartBuilder::on(area)
                    .caption(&panel.title, FONT)
                    .margin_right(40)
                    .margin_bottom(10)
                    .x_label_area_size(50)
                    .y_label_area_size(LEFT)
                    .build_cartesian_2d(across, -0.03..1.06)?;
                plot.configure_mesh()
                    .max_light_lines(0)
                    .label_style(FONT)
                    .x_label_formatter(&|&bytes| format!("{:.0}", ByteSize(bytes as u64).display().si()))
                    .x_desc(self.x_axis)
                    .y_desc(self.y_axis)
                    .draw()?;
                let lifts = label_lifts(panel.points.iter().map(|point| plot.backend_coord(&point.at)));
                plot.draw_series(panel.points.iter().zip(lifts).map(|(point, lift)| {
                    EmptyElement::at(point.at)
                        + Circle::new((0, 0), 4, colour(point.series).filled())
                        + Text::new(point.label.clone(), (6, -lift), (FONT.0, 13))
                }))?;
            }
            Ok(())
        })
    }
}

/// How far above each pixel its label starts: just above, or else on the first lower line that no other label has.
fn label_lifts(pixels: impl Iterator<Item = (i32, i32)>) -> Vec<i32> {
    let mut taken: Vec<(i32, i32)> = Vec::new();
    let place = |(x, y): (i32, i32)| {
        let mut top = y - LABEL_HEIGHT;
        while taken.iter().any(|other| (other.0 - x).abs() < LABEL_WIDTH && (other.1 - top).abs() < LABEL_HEIGHT) {
            top += LABEL_HEIGHT;
        }
        taken.push((x, top));
        y - top
    };
    pixels.map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_labels_of_close_points_move_apart() {
        let pixels = [(100, 50), (105, 50), (110, 50), (300, 50), (100, 200)];
        assert_eq!(label_lifts(pixels.into_iter()), [12, 0, -12, 12, 12]);
    }
}
