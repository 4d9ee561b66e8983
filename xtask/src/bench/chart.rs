//! The slowdowns as bars, on a logarithmic scale.

const LEFT: f64 = 250.0;
const PIXELS_PER_DECADE: f64 = 230.0;
const BAR: usize = 18;

/// `rows` gives each tool's slowdown on each of the `workloads`.
pub(super) fn draw(workloads: &[&str], rows: &[(String, Vec<f64>)]) -> String {
    let group_height = (rows.len() + 2) * BAR;
    let height = workloads.len() * group_height + 2 * BAR;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        format!(
            r#"<text x="{LEFT}" y="{BAR}">CPU time, as a multiple of the untraced program's (logarithmic)</text>"#
        ),
    ];
    for (column, workload) in workloads.iter().enumerate() {
        let top = column * group_height + 2 * BAR;
        lines
            .push(format!(r#"<text x="10" y="{}" font-weight="bold">{workload}</text>"#, top + 12));
        for (row, (tool, ratios)) in rows.iter().enumerate() {
            let (y, ratio) = (top + (row + 1) * BAR, ratios[column]);
            let width = (ratio.log10() * PIXELS_PER_DECADE).max(1.0);
            let color = if tool.starts_with("memtrace") { "#1f77b4" } else { "#aaaaaa" };
            lines.extend([
                format!(
                    r#"<text x="{}" y="{}" text-anchor="end">{tool}</text>"#,
                    LEFT - 8.0,
                    y + 11
                ),
                format!(
                    r#"<rect x="{LEFT}" y="{y}" width="{width:.0}" height="14" fill="{color}"/>"#
                ),
                format!(r#"<text x="{:.0}" y="{}">{ratio:.2}×</text>"#, LEFT + width + 6.0, y + 11),
            ]);
        }
    }
    lines.join("\n") + "\n</svg>\n"
}
