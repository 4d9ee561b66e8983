//! A page of the manual, and what a reader would type or click on it.

use std::fs;
use std::path::{Path, PathBuf};

use super::in_docs;

pub(super) struct Page {
    path: PathBuf,
    text: String,
}

/// A command at a prompt, and the lines that the page shows below it.
pub(super) struct Step {
    pub(super) command: String,
    pub(super) shown: Vec<String>,
}

impl Page {
    pub(super) fn read(path: &str) -> Self {
        Self { path: path.into(), text: fs::read_to_string(path).unwrap() }
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let docs = fs::read_dir(in_docs(""))
            .unwrap()
            .map(|it| it.unwrap().path().to_str().unwrap().to_owned());
        let paths = docs.chain(["../README.md", "../CONTRIBUTING.md"].map(in_docs));
        paths.filter(|path| path.ends_with(".md")).map(|path| Self::read(&path))
    }

    pub(super) fn section(self, title: &str) -> Self {
        let text = self.text.split("\n## ").find(|it| it.starts_with(title)).unwrap().to_owned();
        Self { text, ..self }
    }

    pub(super) fn replacing(&self, old: &str, new: &str) -> Self {
        Self { path: self.path.clone(), text: self.text.replace(old, new) }
    }

    /// The lines of the fenced blocks that are marked with `language`.
    fn fenced(&self, language: &str) -> Vec<String> {
        let blocks = self.text.split("```").skip(1).step_by(2);
        let blocks = blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
        let text = blocks.collect::<String>().replace("\\\n", "");
        text.lines().map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect()
    }

    fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }

    /// The commands that stand alone, without their comments.
    pub(super) fn commands(&self) -> Vec<String> {
        self.fenced("sh")
            .iter()
            .map(|it| it.split(" # ").next().unwrap().trim().to_owned())
            .collect()
    }

    /// Those commands, and all that stands between backticks.
    pub(super) fn code(&self) -> Vec<String> {
        let spans: Vec<String> =
            self.prose().split('`').skip(1).step_by(2).map(str::to_owned).collect();
        [self.commands(), spans].concat()
    }

    /// The commands that are shown with their output.
    pub(super) fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        for line in self.fenced("console") {
            match line.strip_prefix("$ ").or(line.strip_prefix("# ")) {
                Some(command) => {
                    steps.push(Step { command: command.to_owned(), shown: Vec::new() })
                }
                None => steps.last_mut().unwrap().shown.push(line),
            }
        }
        steps
    }

    pub(super) fn broken_links(&self) -> Vec<String> {
        let prose = self.prose();
        let links = prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        let broken = links.filter(|link| !link.contains("://") && !self.leads_somewhere(link));
        broken.map(|link| format!("{}: {link}", self.path.display())).collect()
    }

    fn leads_somewhere(&self, link: &str) -> bool {
        let (file, heading) = link.split_once('#').unwrap_or((link, ""));
        let path = if file.is_empty() { self.path.clone() } else { self.path.with_file_name(file) };
        path.exists() && (heading.is_empty() || anchors(&path).contains(&heading.to_owned()))
    }
}

/// The anchors that GitHub gives the headings of a page.
fn anchors(path: &Path) -> Vec<String> {
    let anchor = |title: &str| {
        let plain = title
            .trim()
            .to_lowercase()
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        plain.replace(' ', "-")
    };
    let prose = Page::read(path.to_str().unwrap()).prose();
    prose
        .lines()
        .filter(|it| it.starts_with('#'))
        .map(|it| anchor(it.trim_start_matches('#')))
        .collect()
}
