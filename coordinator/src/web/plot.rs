//! A scatter plot in SVG, with an interval on each point.

use maud::{Markup, html};

use super::words;

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 300.0;
/// Left, right, top and bottom.
const MARGINS: [f64; 4] = [52.0, 16.0, 12.0, 40.0];
/// More points than this are named only under the pointer.
const MOST_LABELS: usize = 12;
const LINE_HEIGHT: f64 = 13.0;
const LONGEST_LABEL: usize = 36;

pub struct Point<'a> {
    pub x: f64,
    pub y: f64,
    pub interval: Option<[f64; 2]>,
    pub label: &'a str,
    pub address: String,
    pub is_hollow: bool,
}

/// Round numbers that cover some values, and where a value stands between two pixels.
struct Scale {
    ticks: Vec<f64>,
    is_logarithmic: bool,
    pixels: [f64; 2],
}

impl Scale {
    fn new(values: impl Iterator<Item = f64>, may_be_logarithmic: bool, pixels: [f64; 2]) -> Self {
        let ends = |(low, high): (f64, f64), value: f64| (low.min(value), high.max(value));
        // So that the widest span is still finite.
        let (low, high) =
            values.map(|value| value.clamp(f64::MIN / 8.0, f64::MAX / 8.0)).fold((f64::MAX, f64::MIN), ends);
        if may_be_logarithmic && low > 0.0 && high / low > 30.0 {
            let powers = low.log10().floor() as i32..=high.log10().ceil() as i32;
            return Self { ticks: powers.map(|power| 10_f64.powi(power)).collect(), is_logarithmic: true, pixels };
        }
        let low = if may_be_logarithmic { 0.0 } else { low };
        let span = Some(high - low).filter(|span| *span > 1e-9 * high.abs().max(1e-200)).unwrap_or(high.abs().max(1.0));
        let unit = 10_f64.powf((span / 5.0).log10().floor());
        let step = unit * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * unit * 5.0 >= span).unwrap_or(10.0);
        let (first, last) = ((low / step).floor() as i64, (high / step).ceil() as i64);
        Self { ticks: (first..=last.max(first + 1)).map(|n| n as f64 * step).collect(), is_logarithmic: false, pixels }
    }

    fn at(&self, value: f64) -> f64 {
        let along = |value: f64| if self.is_logarithmic { value.log10() } else { value };
        let (low, high) = (along(self.ticks[0]), along(self.ticks[self.ticks.len() - 1]));
        let share = ((along(value) - low) / (high - low)).clamp(0.0, 1.0);
        (10.0 * (self.pixels[0] + share * (self.pixels[1] - self.pixels[0]))).round() / 10.0
    }
}

/// Without the digits that adding steps leaves behind.
fn tick(value: f64) -> String {
    match format!("{value:.9e}").parse::<f64>().unwrap_or(value) {
        whole if whole.fract() == 0.0 && (0.0..1e9).contains(&whole) => words::count(whole as u64),
        other if (1e-6..1e9).contains(&other.abs()) => other.to_string(),
        other => format!("{other:e}"),
    }
}

pub fn plot(points: &[Point], x_title: &str) -> Markup {
    let [left, right, top, bottom] = [MARGINS[0], WIDTH - MARGINS[1], MARGINS[2], HEIGHT - MARGINS[3]];
    let x = Scale::new(points.iter().map(|point| point.x), true, [left, right]);
    let y =
        Scale::new(points.iter().flat_map(|it| it.interval.into_iter().flatten().chain([it.y])), false, [bottom, top]);
    let mut placed = Vec::<(f64, f64)>::new();
    // A label moves down until it covers no other.
    let mut label_height = |across: f64, mut down: f64| {
        while placed.iter().any(|(a, d)| (a - across).abs() < WIDTH / 3.0 && (d - down).abs() < LINE_HEIGHT) {
            down += 1.0;
        }
        placed.push((across, down));
        down + 4.0
    };
    html! {
        svg.plot viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="group" aria-label={ "Score against " (x_title) } {
            @for &value in &y.ticks {
                line.rule x1=(left) x2=(right) y1=(y.at(value)) y2=(y.at(value)) {}
                text.tick x=(left - 8.0) y=(y.at(value) + 4.0) text-anchor="end" { (tick(value)) }
            }
            @for &value in &x.ticks {
                line.rule x1=(x.at(value)) x2=(x.at(value)) y1=(bottom) y2=(bottom + 4.0) {}
                text.tick x=(x.at(value)) y=(bottom + 17.0) text-anchor="middle" { (tick(value)) }
            }
            text.tick x=((left + right) / 2.0) y=(HEIGHT - 4.0) text-anchor="middle" { (x_title) }
            @for point in points {
                @let (across, down) = (x.at(point.x), y.at(point.y));
                a href=(point.address) {
                    title { (words::excerpt(point.label)) ": " (words::number(Some(point.y))) " at " (words::value(point.x)) }
                    @if let Some([low, high]) = point.interval { line x1=(across) x2=(across) y1=(y.at(low)) y2=(y.at(high)) {} }
                    circle.hollow[point.is_hollow] cx=(across) cy=(down) r="4.5" {}
                    @if points.len() <= MOST_LABELS {
                        @let (shift, anchor) = if across > WIDTH * 0.6 { (-9.0, "end") } else { (9.0, "start") };
                        text x=(across + shift) y=(label_height(across, down)) text-anchor=(anchor) {
                            (String::from_iter(words::visible(point.label).chars().take(LONGEST_LABEL)))
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_values_get_a_few_round_ticks() {
        let ticks = |values: &[f64], may_be_logarithmic| {
            let scale = Scale::new(values.iter().copied(), may_be_logarithmic, [0.0, 100.0]);
            assert!(values.iter().all(|value| scale.at(*value).is_finite()));
            Vec::from_iter(scale.ticks.into_iter().map(tick)).join(" ")
        };
        assert_eq!(ticks(&[0.31, 0.68], false), "0.3 0.4 0.5 0.6 0.7");
        assert_eq!(ticks(&[40.0, 9000.0], true), "10 100 1,000 10,000");
        assert_eq!(ticks(&[0.0, 0.0], true), "0 0.2");
        assert!(ticks(&[f64::MIN, f64::MAX], false).split(' ').count() < 10);
    }
}
