//! Draws a laid-out graph as SVG. The layout crate's own writer scales arrowheads with their lines,
//! bends labels along them, and has no room for a caption, tooltips or a script that zooms.

use std::io::{self, Write};

use layout::core::format::{ClipHandle, RenderBackend};
use layout::core::geometry::Point;
use layout::core::style::StyleAttr;

use crate::text::xml_text;

const CAPTION_HEIGHT: f64 = 88.0;
const ZOOM_SCRIPT: &str = include_str!("zoom.js");
const MIN_WIDTH: f64 = 800.0;

#[derive(Default)]
pub(super) struct Picture {
    shapes: String,
    /// These go on top.
    texts: String,
    width: f64,
    height: f64,
}

impl Picture {
    fn include(&mut self, corner: Point) {
        (self.width, self.height) =
            (self.width.max(corner.x + 60.0), self.height.max(corner.y + 20.0));
    }

    pub(super) fn write(&self, caption: &[String; 3], out: &mut dyn Write) -> io::Result<()> {
        let (width, height) = (self.width.max(MIN_WIDTH), self.height + CAPTION_HEIGHT);
        let ([title, subtitle, key], Self { shapes, texts, .. }) =
            (caption.each_ref().map(|it| xml_text(it)), self);
        writeln!(
            out,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height:.0}" viewBox="0 0 {width:.0} {height:.0}" font-family="sans-serif">
<marker id="head" markerUnits="userSpaceOnUse" markerWidth="10" markerHeight="10" refX="9" refY="5" orient="auto-start-reverse"><path d="M0 0L10 5L0 10z" fill="#555"/></marker>
<rect width="100%" height="100%" fill="white"/>
<g id="graph" transform="translate(0 {CAPTION_HEIGHT})" text-anchor="middle">
{shapes}<g pointer-events="none">{texts}</g></g>
<path d="M0 0H99999V{CAPTION_HEIGHT}H0z" fill="white" opacity="0.9"/><g font-size="12">
<text x="10" y="22" font-size="16">{title}</text><text x="10" y="42">{subtitle}</text><text x="10" y="60">{key}</text><text id="help" x="10" y="78" fill="#555"/></g>
<script><![CDATA[{ZOOM_SCRIPT}]]></script></svg>"##
        )
    }
}

/// The layout crate hands on a shape's "properties" untouched, so they carry its tooltip.
fn title(tooltip: Option<String>) -> String {
    let lines: Vec<String> = tooltip.iter().flat_map(|it| it.lines()).map(xml_text).collect();
    format!("<title>{}</title>", lines.join("\n"))
}

fn stroke(look: &StyleAttr) -> String {
    format!(r#"stroke="{}" stroke-width="{}""#, look.line_color.to_web_color(), look.line_width)
}

impl RenderBackend for Picture {
    fn draw_rect(
        &mut self,
        at: Point,
        size: Point,
        look: &StyleAttr,
        tooltip: Option<String>,
        _: Option<ClipHandle>,
    ) {
        self.include(at.add(size));
        let fill = look.fill_color.map_or("none".to_owned(), |color| color.to_web_color());
        self.shapes += &format!(
            r#"<rect x="{:.0}" y="{:.0}" width="{:.0}" height="{:.0}" rx="4" fill="{fill}" {}>{}</rect>"#,
            at.x,
            at.y,
            size.x,
            size.y,
            stroke(look),
            title(tooltip)
        );
    }

    fn draw_text(&mut self, center: Point, text: &str, look: &StyleAttr) {
        self.include(center);
        let (size, count) = (look.font_size as f64, text.lines().count() as f64);
        for (row, line) in text.lines().enumerate() {
            let y = center.y + (row as f64 - count / 2.0 + 0.8) * size * 1.15;
            self.texts += &format!(
                r#"<text x="{:.0}" y="{y:.0}" font-size="{size}">{}</text>"#,
                center.x,
                xml_text(line)
            );
            self.texts.push('\n');
        }
    }

    /// The first pair is a start and its control point; each later one, a control point and an end.
    fn draw_arrow(
        &mut self,
        path: &[(Point, Point)],
        is_dashed: bool,
        (at_start, _): (bool, bool),
        look: &StyleAttr,
        tooltip: Option<String>,
        _: &str,
    ) {
        let mut curve = String::new();
        for (index, &(first, second)) in path.iter().enumerate() {
            self.include(second);
            let (before, between) = [("M", "C"), (" ", " "), ("S", " ")][index.min(2)];
            curve += &format!(
                "{before}{:.0} {:.0}{between}{:.0} {:.0}",
                first.x, first.y, second.x, second.y
            );
        }
        let dashes = if is_dashed { r#" stroke-dasharray="6 4""# } else { "" };
        // An edge that points upward has been turned round.
        let head = if at_start { "marker-start" } else { "marker-end" };
        self.shapes += &format!(
            r#"<path d="{curve}" fill="none" {head}="url(#head)" {}{dashes}>{}</path>"#,
            stroke(look),
            title(tooltip)
        );
    }

    // A graph of boxes and arrows needs none of these.
    fn draw_line(&mut self, _: Point, _: Point, _: &StyleAttr, _: Option<String>) {}

    fn draw_circle(&mut self, _: Point, _: Point, _: &StyleAttr, _: Option<String>) {}

    fn create_clip(&mut self, _: Point, _: Point, _: usize) -> ClipHandle {
        0
    }
}
