//! Lines and points on two axes, as SVG that takes its colours from the page and names what the pointer is on.

use std::ops::Range;

use maud::{Markup, html};

const WIDTH: f64 = 540.0;
const HEIGHT: f64 = 270.0;
const ACROSS: Range<f64> = 62.0..WIDTH - 14.0;
const UPWARDS: Range<f64> = HEIGHT - 40.0..10.0;
/// A longer line is thinned.
const MOST_POINTS: usize = 1000;

pub struct Series {
    pub name: String,
    /// A class of the style sheet.
    pub colour: String,
    /// One point is drawn as a dot, and more as a line.
    pub points: Vec<[f64; 2]>,
    /// Stands beside a dot.
    pub label: Option<String>,
    /// A bar through a dot.
    pub interval: Option<[f64; 2]>,
}

#[derive(Clone, Copy)]
pub enum Axis {
    Linear(&'static str),
    /// Linear, with ticks at whole numbers only.
    Count(&'static str),
    /// Linear, and it starts at 0.
    FromZero(&'static str),
    /// Values that are not positive are left out.
    Log(&'static str),
}

struct Scale {
    axis: Axis,
    /// Logarithms, on such an axis.
    values: Range<f64>,
    pixels: Range<f64>,
}

impl Axis {
    fn label(self) -> &'static str {
        let (Self::Linear(label) | Self::Count(label) | Self::FromZero(label) | Self::Log(label)) = self;
        label
    }

    fn linear(self, value: f64) -> f64 {
        if let Self::Log(_) = self { value.log10() } else { value }
    }
}

impl Scale {
    fn new(axis: Axis, values: impl Iterator<Item = f64>, pixels: Range<f64>) -> Self {
        let values = values.map(|value| axis.linear(value)).filter(|value| value.is_finite());
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        let margin = if high - low > 1e-9 * high.abs() { 0.06 * (high - low) } else { (0.1 * high.abs()).max(0.5) };
        let low = if let Axis::FromZero(_) = axis { low.min(0.0) } else { low - margin };
        Self { axis, values: low..high + margin, pixels }
    }

    /// What lies beyond the axis is at its end.
    fn at(&self, value: f64) -> f64 {
        let Self { axis, values, pixels } = self;
        let share = (axis.linear(value).max(values.start).min(values.end) - values.start) / (values.end - values.start);
        (10.0 * (pixels.start + share * (pixels.end - pixels.start))).round() / 10.0
    }

    fn ticks(&self) -> Vec<f64> {
        let Range { start, end } = self.values;
        if let Axis::Log(_) = self.axis {
            let firsts: &[f64] = if end - start > 2.5 { &[1.0] } else { &[1.0, 2.0, 5.0] };
            let decades = (start.floor() as i32..=end as i32).step_by(1 + (end - start) as usize / 10);
            let ticks = decades.flat_map(|decade| firsts.iter().map(move |first| first * 10f64.powi(decade)));
            let ticks: Vec<_> = ticks.filter(|tick| self.values.contains(&tick.log10())).collect();
            return if ticks.len() > 1 { ticks } else { even_ticks(10f64.powf(start), 10f64.powf(end), 0.0) };
        }
        even_ticks(start, end, if let Axis::Count(_) = self.axis { 1.0 } else { 0.0 })
    }
}

/// About five multiples of a round step.
fn even_ticks(start: f64, end: f64, least_step: f64) -> Vec<f64> {
    let rough = ((end - start) / 7.0).max(least_step);
    let steps = [1.0, 2.0, 5.0, 10.0].map(|first| first * 10f64.powf(rough.log10().floor()));
    let step = steps.into_iter().find(|&step| step >= rough).unwrap_or(rough);
    ((start / step).ceil() as i64..=(end / step).floor() as i64).map(|count| count as f64 * step).collect()
}

/// With no more digits than it needs, and six at most.
pub fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.5e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-4..1e7).contains(&rounded.abs()) { rounded.to_string() } else { format!("{rounded:e}") }
}

/// Nothing if there is no point to draw.
pub fn plot(title: &str, [x, y]: [Axis; 2], mut series: Vec<Series>) -> Markup {
    for Series { points, .. } in &mut series {
        points.retain(|point| x.linear(point[0]).is_finite() && y.linear(point[1]).is_finite());
        let step = points.len().div_ceil(MOST_POINTS).max(1);
        *points = points.iter().rev().step_by(step).rev().copied().collect();
    }
    series.retain(|own| !own.points.is_empty());
    if series.is_empty() {
        return html! {};
    }
    let values = |at: usize| series.iter().flat_map(|own| &own.points).map(move |point| point[at]);
    let (x, y) = (Scale::new(x, values(0), ACROSS), Scale::new(y, values(1), UPWARDS));
    let middle = |pixels: &Range<f64>| (pixels.start + pixels.end) / 2.0;
    html! {
        section {
            h2 { (title) }
            svg.plot viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for tick in x.ticks() {
                    line.grid x1=(x.at(tick)) x2=(x.at(tick)) y1=(UPWARDS.start) y2=(UPWARDS.end) {}
                    text x=(x.at(tick)) y=(UPWARDS.start + 15.0) text-anchor="middle" { (number(tick)) }
                }
                @for tick in y.ticks() {
                    line.grid x1=(ACROSS.start) x2=(ACROSS.end) y1=(y.at(tick)) y2=(y.at(tick)) {}
                    text x=(ACROSS.start - 6.0) y=(y.at(tick)) dy="4" text-anchor="end" { (number(tick)) }
                }
                text x=(middle(&ACROSS)) y=(HEIGHT - 5.0) text-anchor="middle" { (x.axis.label()) }
                text x=(-middle(&UPWARDS)) y="11" transform="rotate(-90)" text-anchor="middle" { (y.axis.label()) }
                @for own in &series { g class=(own.colour) { (marks(own, &x, &y)) } }
                (labels(&series, &x, &y))
            }
        }
    }
}

fn marks(series: &Series, x: &Scale, y: &Scale) -> Markup {
    let &[[across, up]] = &series.points[..] else {
        let points: String =
            series.points.iter().map(|point| format!("{},{} ", x.at(point[0]), y.at(point[1]))).collect();
        return html! { polyline points=(points) { title { (series.name) } } };
    };
    let (left, top) = (x.at(across), y.at(up));
    html! {
        @if let Some([low, high]) = series.interval { line x1=(left) x2=(left) y1=(y.at(low)) y2=(y.at(high)) {} }
        circle cx=(left) cy=(top) r="4.5" { title { (series.name) ": " (number(up)) } }
    }
}

/// Puts each label on the side of its dot where it covers the fewest others.
fn labels(series: &[Series], x: &Scale, y: &Scale) -> Markup {
    const CHARACTER: f64 = 7.0;
    const LINE: f64 = 12.0;
    let dots =
        series.iter().filter_map(|own| Some((own.label.as_ref()?, x.at(own.points[0][0]), y.at(own.points[0][1]))));
    // Each is a middle and a width.
    let mut taken: Vec<_> = dots.clone().map(|(_, left, top)| [left, top, LINE]).collect();
    let mut placed = vec![];
    for (label, left, top) in dots {
        let width = CHARACTER * label.chars().count() as f64;
        let (aside, within) = (width / 2.0 + 8.0, left.max(ACROSS.start + width / 2.0).min(WIDTH - width / 2.0));
        let places = [[left + aside, top], [left - aside, top], [within, top + LINE + 2.0], [within, top - LINE - 2.0]];
        let cost = |&[left, top]: &[f64; 2]| {
            let covers =
                |other: &&[f64; 3]| (left - other[0]).abs() < (width + other[2]) / 2.0 && (top - other[1]).abs() < LINE;
            (left - width / 2.0 < ACROSS.start || left + width / 2.0 > WIDTH, taken.iter().filter(covers).count())
        };
        let [left, top] = places.into_iter().min_by_key(cost).expect("there are places");
        taken.push([left, top, width]);
        placed.push((label, left.round(), top.round()));
    }
    html! { @for (label, left, top) in placed { text.label x=(left) y=(top) dy="4" text-anchor="middle" { (label) } } }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(axis: Axis, values: &[f64]) -> String {
        let scale = Scale::new(axis, values.iter().copied(), ACROSS);
        scale.ticks().into_iter().map(number).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ticks_are_round_and_few_for_any_values() {
        assert_eq!(ticks(Axis::Linear(""), &[0.1, 0.7]), "0.1 0.2 0.3 0.4 0.5 0.6 0.7");
        assert_eq!(ticks(Axis::Count(""), &[1.0, 2.0]), "1 2");
        assert_eq!(ticks(Axis::Log(""), &[0.0, 1e-5, 0.2]), "1e-5 0.0001 0.001 0.01 0.1");
        assert_eq!(ticks(Axis::Log(""), &[0.031, 0.034]), "0.031 0.0315 0.032 0.0325 0.033 0.0335 0.034");
        assert_eq!(ticks(Axis::FromZero(""), &[0.0]), "0 0.1 0.2 0.3 0.4 0.5");
    }
}
