//! Line plots as SVG.

use std::fmt::Write;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 420.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 64.0;
const BOTTOM: f64 = HEIGHT - 52.0;
/// Told apart by people with any common colour blindness.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
/// A longer line is drawn from the means of runs of its points.
const MOST_POINTS: usize = 1000;
/// The points of a line this short are marked.
const MOST_MARKS: usize = 40;

pub struct Line<'a> {
    pub name: &'a str,
    /// In the order of x. Those that are not finite are left out.
    pub points: &'a [(f64, f64)],
}

pub struct Plot<'a> {
    pub title: &'a str,
    pub x_label: &'a str,
    pub y_label: &'a str,
    /// Whether x is a count, which has no ticks between whole numbers.
    pub x_is_whole: bool,
    pub lines: &'a [Line<'a>],
}

impl Plot<'_> {
    pub fn svg(&self) -> String {
        let lines: Vec<_> = self.lines.iter().map(|line| thinned(line.points, MOST_POINTS)).collect();
        let finest = if self.x_is_whole { 1.0 } else { 0.0 };
        let x = Axis::covering(lines.iter().flatten().map(|point| point.0), finest, (LEFT, RIGHT));
        let y = Axis::covering(lines.iter().flatten().map(|point| point.1), 0.0, (BOTTOM, TOP));
        let mut parts = vec![
            format!(
                r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13" fill="#333">"##
            ),
            format!(r#"<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#),
            text(LEFT, 26.0, r#"font-size="16" font-weight="bold""#, self.title),
            text((LEFT + RIGHT) / 2.0, HEIGHT - 12.0, r#"text-anchor="middle""#, self.x_label),
            text(
                -(TOP + BOTTOM) / 2.0,
                20.0,
                r#"text-anchor="middle" transform="rotate(-90)""#,
                self.y_label,
            ),
        ];
        parts.extend(grid(&x, &y));
        let mut legend_at = LEFT;
        for ((line, points), colour) in self.lines.iter().zip(&lines).zip(COLOURS.iter().cycle()) {
            if !points.is_empty() {
                parts.push(curve(points.iter().map(|point| (x.place(point.0), y.place(point.1))), colour));
                parts.push(format!(r#"<path d="M{legend_at} 44h18" stroke="{colour}" stroke-width="3"/>"#));
                parts.push(text(legend_at + 24.0, 48.0, r#"text-anchor="start""#, line.name));
                legend_at += 48.0 + 7.0 * line.name.chars().count() as f64;
            }
        }
        parts.join("\n") + "\n</svg>\n"
    }
}

/// At most `most` finite points, each the mean of a run of the given ones.
pub fn thinned(points: &[(f64, f64)], most: usize) -> Vec<(f64, f64)> {
    let finite: Vec<_> = points.iter().filter(|(x, y)| x.is_finite() && y.is_finite()).collect();
    let count = finite.len().min(most);
    let mean = |index: usize| {
        let run = &finite[index * finite.len() / count..(index + 1) * finite.len() / count];
        let (x, y) = run.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0, sum.1 + point.1));
        (x / run.len() as f64, y / run.len() as f64)
    };
    (0..count).map(mean).collect()
}

/// Ticks at the multiples `first..=last` of `spacing`, spread between two pixels.
struct Axis {
    first: f64,
    last: f64,
    spacing: f64,
    pixels: (f64, f64),
}

impl Axis {
    fn covering(values: impl Iterator<Item = f64>, finest: f64, pixels: (f64, f64)) -> Self {
        let range = values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (low, high) = range.unwrap_or((0.0, 1.0));
        let span = if high > low { (high - low).max(high.abs() * 1e-6) } else { high.abs().max(1.0) };
        let least = (span / 8.0).max(finest);
        let decade = 10f64.powf(least.log10().floor());
        let spacing =
            decade * [1.0, 2.0, 5.0].into_iter().find(|step| step * decade >= least).unwrap_or(10.0);
        let first = (low / spacing).floor();
        Self { first, last: (high / spacing).ceil().max(first + 1.0), spacing, pixels }
    }

    fn place(&self, value: f64) -> f64 {
        let share = (value / self.spacing - self.first) / (self.last - self.first);
        self.pixels.0 + share * (self.pixels.1 - self.pixels.0)
    }

    /// Each tick's pixel and label.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.spacing.log10() - 1e-9).ceil().max(0.0) as usize;
        (0..=(self.last - self.first) as usize).map(move |index| {
            let value = (self.first + index as f64) * self.spacing;
            (self.place(value), format!("{value:.decimals$}"))
        })
    }
}

fn grid(x: &Axis, y: &Axis) -> impl Iterator<Item = String> {
    let columns = x.ticks().map(|(at, label)| {
        let label = text(at, BOTTOM + 18.0, r#"text-anchor="middle""#, &label);
        format!(r##"<path d="M{at:.1} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>{label}"##)
    });
    let rows = y.ticks().map(|(at, label)| {
        let label = text(LEFT - 8.0, at + 4.0, r#"text-anchor="end""#, &label);
        format!(r##"<path d="M{LEFT} {at:.1}H{RIGHT}" stroke="#e4e4e4"/>{label}"##)
    });
    columns.chain(rows)
}

fn curve(pixels: impl ExactSizeIterator<Item = (f64, f64)>, colour: &str) -> String {
    let (is_marked, mut points, mut marks) = (pixels.len() <= MOST_MARKS, String::new(), String::new());
    for (x, y) in pixels {
        let _ = write!(points, "{x:.1},{y:.1} ");
        if is_marked {
            let _ = write!(marks, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#);
        }
    }
    let style = r#"fill="none" stroke-width="1.5" stroke-linejoin="round""#;
    format!(r#"<polyline points="{}" stroke="{colour}" {style}/>{marks}"#, points.trim_end())
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    // XML has no way to write most control characters.
    let content =
        content.replace(|letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'), " ");
    let content = content.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{content}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn svg(name: &str, points: &[(f64, f64)]) -> String {
        Plot { title: name, x_label: name, y_label: name, x_is_whole: true, lines: &[Line { name, points }] }
            .svg()
    }

    #[test]
    fn points_land_on_round_axes() {
        let svg = svg("loss", &[(0.0, 4.0), (10.0, f64::NAN), (20.0, 0.0)]);
        assert!(svg.contains(&format!(r#"points="{LEFT:.1},{TOP:.1} {RIGHT:.1},{BOTTOM:.1}""#)), "{svg}");
        assert!(svg.contains(">15</text>") && svg.contains(">3.5</text>"), "{svg}");
    }

    #[test]
    fn any_points_give_a_small_plot() {
        let long: Vec<_> = (0..100_000).map(|step| (f64::from(step), f64::from(step % 7))).collect();
        for points in
            [&[][..], &[(1.0, 0.0)], &[(1.0, 2.0), (2.0, 2.0 + 1e-15)], &[(1.0, 1e30), (2.0, 0.0)], &long]
        {
            let svg = svg("loss", points);
            assert!(svg.len() < 20_000 && !svg.contains("NaN") && !svg.contains("inf"), "{svg}");
        }
    }

    #[test]
    fn names_stay_text() {
        let svg = svg("<b>&\u{1b}", &[(1.0, 1.0)]);
        assert_eq!(svg.matches(">&lt;b&gt;&amp; </text>").count(), 4);
    }
}
