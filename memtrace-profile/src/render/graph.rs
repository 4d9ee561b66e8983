//! The call graph, as DOT for Graphviz, or laid out here as SVG.

use std::io::{self, Write};

use layout::core::base::Orientation;
use layout::core::color::Color;
use layout::core::style::{LineStyleKind, StyleAttr};
use layout::std_shapes::render::get_shape_size;
use layout::std_shapes::shapes::{Arrow, Element, LineEndKind, ShapeKind};
use layout::topo::layout::VisualGraph;

use super::picture::Picture;
use super::{caption, flame, names};
use crate::analysis::graph::{Edge, Graph};
use crate::analysis::top::Row;
use crate::profile::Profile;
use crate::text::printable;
use crate::units::percent;

/// A name that is longer than this goes on in the next line of its box.
const LINE_CHARS: usize = 40;

/// How a node or an edge is drawn. The more it weighs, the redder and larger it is.
struct Look {
    label: String,
    line: u32,
    fill: u32,
    font_size: usize,
    width: usize,
}

impl Look {
    fn new(label: String, share: f64, own_share: f64) -> Self {
        let mix = |from: [f64; 3], to: [f64; 3]| {
            let channels =
                from.into_iter().zip(to).map(|(from, to)| from + (to - from) * share.sqrt());
            channels.fold(0, |color, channel| color << 8 | channel as u32)
        };
        Self {
            label,
            line: mix([150.0, 150.0, 150.0], [180.0, 30.0, 20.0]),
            fill: mix([245.0, 245.0, 245.0], [250.0, 215.0, 205.0]),
            font_size: 12 + (12.0 * own_share.sqrt()) as usize,
            width: 1 + (2.5 * share) as usize,
        }
    }

    fn of_node(profile: &Profile, total: f64, node: &Row, name: &str) -> Self {
        let figure = |value| {
            format!("{} ({})", profile.metric.unit().format(value), percent(value as f64 / total))
        };
        let figures = match node.flat {
            flat if flat == node.cumulative => figure(flat),
            0 => format!("0 of {}", figure(node.cumulative)),
            flat => format!("{}\nof {}", figure(flat), figure(node.cumulative)),
        };
        Self::new(
            format!("{name}\n{figures}"),
            node.cumulative as f64 / total,
            node.flat as f64 / total,
        )
    }

    fn of_edge(profile: &Profile, total: f64, edge: &Edge) -> Self {
        Self::new(profile.metric.unit().format(edge.value), edge.value as f64 / total, 0.0)
    }

    fn style(&self) -> StyleAttr {
        let color = |rgb: u32| Color::new(rgb << 8 | 0xff);
        StyleAttr::new(color(self.line), self.width, Some(color(self.fill)), 4, self.font_size)
    }
}

fn caption(profile: &Profile, graph: &Graph) -> [String; 3] {
    let pruned = match graph.pruned_nodes {
        0 => String::new(),
        count => format!(" ({count} small functions left out)"),
    };
    let has_dashes = graph.edges.iter().any(|edge| !edge.is_direct);
    let dashes =
        if has_dashes { " A dashed call passes through functions that are left out." } else { "" };
    [
        format!("{}{pruned}", profile.title()),
        caption::headline(profile),
        format!("A box with “1 of 5” has 1 of its own, and 5 with all that it calls.{dashes}"),
    ]
}

pub fn write_dot(profile: &Profile, graph: &Graph, out: &mut dyn Write) -> io::Result<()> {
    let quoted = |text: &str| {
        let text = text.replace('\\', r"\\").replace('"', r#"\""#).replace('&', "&amp;");
        format!(r#""{}""#, text.replace('\n', r"\n"))
    };
    let total = profile.total() as f64;
    writeln!(
        out,
        "digraph memtrace {{\n  label={} labelloc=t",
        quoted(&caption(profile, graph).join("\n"))
    )?;
    writeln!(out, "  node [shape=box style=filled]")?;
    for (index, node) in graph.nodes.iter().enumerate() {
        let Look { label, line, fill, font_size, .. } =
            Look::of_node(profile, total, node, &printable(&node.name));
        let label = quoted(&label);
        writeln!(
            out,
            r##"  n{index} [label={label} fontsize={font_size} color="#{line:06x}" fillcolor="#{fill:06x}"]"##
        )?;
    }
    for edge @ Edge { caller, callee, is_direct, .. } in &graph.edges {
        let Look { label, line, width, .. } = Look::of_edge(profile, total, edge);
        let (label, style) = (quoted(&label), if *is_direct { "solid" } else { "dashed" });
        writeln!(
            out,
            r##"  n{caller} -> n{callee} [label={label} penwidth={width} style={style} color="#{line:06x}"]"##
        )?;
    }
    writeln!(out, "}}")
}

pub fn write_svg(profile: &Profile, graph: &Graph, out: &mut dyn Write) -> io::Result<()> {
    if graph.nodes.is_empty() {
        return flame::write_empty(profile, out);
    }
    let (total, down) = (profile.total() as f64, Orientation::TopToBottom);
    let mut drawing = VisualGraph::new(down);
    let names = names::all_short(graph.nodes.iter().map(|node| &*node.name));
    let handles = graph.nodes.iter().zip(&names).map(|(node, name)| {
        let look = Look::of_node(profile, total, node, &wrapped(name));
        let tooltip = Look::of_node(profile, total, node, &printable(&node.name)).label;
        let shape = ShapeKind::new_box(&look.label);
        let mut size = get_shape_size(down, &shape, look.font_size, false);
        // The crate takes a character to be as wide as it is high.
        (size.x, size.y) = (size.x * 0.6 + 12.0, size.y + 8.0);
        drawing.add_node(Element::create_with_properties(
            shape,
            look.style(),
            down.flip(),
            size,
            tooltip,
        ))
    });
    let handles: Vec<_> = handles.collect();
    for edge in &graph.edges {
        let look = Look::of_edge(profile, total, edge);
        let line = if edge.is_direct { LineStyleKind::Normal } else { LineStyleKind::Dashed };
        let tooltip = format!("{}\n→ {}\n{}", names[edge.caller], names[edge.callee], look.label);
        let arrow = Arrow::with_properties(
            LineEndKind::None,
            LineEndKind::Arrow,
            line,
            &look.label,
            &look.style(),
            tooltip,
            &None,
            &None,
        );
        drawing.add_edge(arrow, handles[edge.caller], handles[edge.callee]);
    }
    let mut picture = Picture::default();
    drawing.do_it(false, false, false, &mut picture);
    picture.write(&caption(profile, graph), out)
}

/// Breaks a long name into lines, after a separator where there is one.
fn wrapped(mut name: &str) -> String {
    let mut lines = Vec::new();
    while let Some((most, _)) = name.char_indices().nth(LINE_CHARS) {
        let separator = name[..most].rfind([':', '.', ' ', '_', '/']).filter(|&it| it >= most / 2);
        let (line, rest) = name.split_at(separator.map_or(most, |it| it + 1));
        lines.push(line);
        name = rest;
    }
    lines.push(name);
    lines.join("\n")
}
