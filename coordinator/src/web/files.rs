//! What an agent changed in its sandbox: a tree of files, and the differences in each.

use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::extract::State;
use evalq_core::blocking::blocking;
use maud::{Markup, html};
use serde::Deserialize;
use similar::{ChangeTag, TextDiff};

use super::filter::Selection;
use super::layout::Page;
use super::trial::TrialView;
use super::words::{self, count, visible};
use super::{ErrorPage, PageQuery, address, forks};
use crate::Coordinator;
use crate::error::Error;
use crate::files::changes::{Change, Changes, Content};
use crate::people::Caller;

const FILES_SHOWN: usize = 1000;
const LINES_SHOWN: usize = 2000;
/// A folder with more files than this starts folded, and so do their contents.
const FILES_OPEN: usize = 30;
const CONTEXT_LINES: usize = 3;
/// After this a difference is still right, and may be longer than it need be.
const DIFF_TIME: Duration = Duration::from_millis(20);

#[derive(Deserialize)]
pub struct Query {
    run: String,
    n: u32,
}

type File<'a> = (usize, &'a PathBuf, &'a Change);

pub async fn page(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    query: PageQuery<Query>,
) -> Result<Page, ErrorPage> {
    let Query { run, n } = query?.0;
    let run = coordinator.find_for(&caller, &run).await?;
    let shown = TrialView::read(&coordinator, &run, n.into(), "").await?;
    let changes = coordinator.changes(&run, n.into()).await?;
    let listing = blocking(move || Ok::<_, Error>(listing(&changes))).await?;
    let trial = (("sample", &shown.trial.sample_id), ("epoch", shown.trial.epoch));
    let body = html! {
        .title {
            div { h1 { (shown.title(&run)) } p.muted { (run.header.name) " · " code { (forks::command("shell", &run.id, &shown.trial, None)) } } }
            .actions {
                a.button href=(Selection::all(&run.id).trial_address(n.into())) { "Transcript" }
                a.button download href=(address(&format!("v1/runs/{}/files.tar", run.id), &trial)) { "↓ Files" }
            }
        }
        (listing)
    };
    Ok(Page::new("Files", body))
}

fn listing(Changes { by_path, unchanged, missing }: &Changes) -> Markup {
    let mut files = Vec::from_iter((0..).zip(by_path).map(|(number, (path, change))| (number, path, change)));
    // Where there are too many, the eval's own files come before what was installed or built.
    files.sort_by_key(|(_, _, change)| change.before.is_none());
    files.truncate(FILES_SHOWN);
    let in_order = html! { @for (place, file) in files.iter().enumerate() { (card(file, place < FILES_OPEN)) } };
    files.sort_by_key(|(number, ..)| *number);
    html! {
        @for why in missing { p.notice.warn { (visible(why)) } }
        @if by_path.len() > FILES_SHOWN {
            p.notice { "Of " (count(by_path.len() as u64)) " files, " (count(FILES_SHOWN as u64)) " are shown. The download has all." }
        }
        @if files.is_empty() { .card.empty { p { "No file was changed." } } } @else {
            .reading.browsing {
                aside { nav.card.tree aria-label="Files" { (tree(&files, Path::new("/"), 0)) } }
                div { (in_order) }
            }
        }
        p.muted {
            "Differences are from the eval's " code { "files" } ", of which " (unchanged) " are unchanged. What the image held is "
            "not recorded, so any other file is shown whole, whether it is new or changed, and by the agent or by " code { "setup" } "."
        }
    }
}

/// `files` are in order, and all under `folder`.
fn tree(files: &[File], folder: &Path, depth: usize) -> Markup {
    const DEEPEST: usize = 32;
    let first_name =
        |path: &Path| path.strip_prefix(folder).ok().and_then(|rest| rest.iter().next()).map(ToOwned::to_owned);
    let shown = |path: &Path| words::excerpt(&path.strip_prefix(folder).unwrap_or(path).to_string_lossy());
    html! {
        @for group in files.chunk_by(|a, b| depth < DEEPEST && first_name(a.1) == first_name(b.1)) {
            @if let [(number, path, change)] = group {
                a href={ "#file-" (number) } { (badge(change)) " " (shown(path)) }
            } @else {
                @let shared = group[0].1.ancestors().find(|it| group.iter().all(|file| file.1.starts_with(it))).unwrap_or(folder);
                details open[group.len() <= FILES_OPEN] { summary { (shown(shared)) "/" } (tree(group, shared, depth + 1)) }
            }
        }
    }
}

fn badge(change: &Change) -> Markup {
    html! {
        @match (&change.before, &change.after) {
            (Some(_), Some(_)) => span.badge.warn { "changed" },
            (Some(_), None) => span.badge.errored { "deleted" },
            (None, _) => span.badge.completed { "written" },
        }
    }
}

fn card((number, path, change): &File, is_open: bool) -> Markup {
    let text = |side: &'_ Option<_>| side.as_ref().map_or(Some(String::new()), |it: &Content| it.text.clone());
    let size = change.after.as_ref().or(change.before.as_ref()).map(|content| content.size);
    html! {
        details.card.file id={ "file-" (number) } open[is_open] {
            summary {
                b.mono { (visible(&path.to_string_lossy())) } " " (badge(change))
                @if let Some(size) = size { " " (count(size)) " bytes" }
                @if let Some(remark) = &change.remark { " · " (visible(remark)) }
            }
            @match text(&change.before).zip(text(&change.after)) {
                Some((before, after)) => (diff(&before, &after)),
                None => p.muted { "It is not text, or there is too much to show." },
            }
        }
    }
}

fn diff(before: &str, after: &str) -> Markup {
    let diff = TextDiff::configure().timeout(DIFF_TIME).diff_lines(before, after);
    let hunks = diff.grouped_ops(CONTEXT_LINES);
    let lines = hunks.iter().enumerate().flat_map(|(place, hunk)| {
        let gap = (place > 0).then_some(None);
        gap.into_iter().chain(hunk.iter().flat_map(|operation| diff.iter_changes(operation)).map(Some))
    });
    let lines = Vec::from_iter(lines.take(LINES_SHOWN + 1));
    html! {
        table.diff {
            @for line in lines.iter().take(LINES_SHOWN) {
                @if let Some(line) = line {
                    tr.added[line.tag() == ChangeTag::Insert].removed[line.tag() == ChangeTag::Delete] {
                        @for index in [line.old_index(), line.new_index()] { td.num { @if let Some(index) = index { (index + 1) } } }
                        td.num { (line.tag()) }
                        td { (visible(line.value().trim_end_matches(['\r', '\n']))) }
                    }
                } @else { tr.gap { td colspan="4" { "⋯" } } }
            }
        }
        @if lines.len() > LINES_SHOWN { p.muted { "Only the first " (count(LINES_SHOWN as u64)) " lines are shown." } }
    }
}
