//! `files`: lists a trial's files, or writes them to a folder.

use std::path::PathBuf;

use evalq_core::files::{FileKind, TrialFile, TrialFiles};

use super::unpack::unpack;
use crate::app::App;
use crate::client::ApiCall;
use crate::display::{self, lists};
use crate::exit::{Exit, Outcome};

const LEFT_OUT_SHOWN: usize = 5;

pub async fn files(app: &App, run: &str, sample: &str, epoch: u32, output: Option<PathBuf>) -> Outcome {
    let client = app.client().await?;
    let (run, trial) = (client.status(run).await?.id, (("sample", sample), ("epoch", epoch)));
    let listing: TrialFiles = client.json(ApiCall::get(&["runs", &run.0, "files"]).query(trial)).await?;
    if let Some(output) = &output {
        unpack(client.stream(ApiCall::get(&["runs", &run.0, "files.tar"]).query(trial)).await?, output)?;
        let left_out = listing.files.iter().filter_map(|file| Some((&file.path, file.left_out.as_ref()?)));
        for (path, why) in left_out.clone().take(LEFT_OUT_SHOWN) {
            display::note(&format!("{} is left out, since {why}", path.escape_debug()));
        }
        if let more @ 1.. = left_out.skip(LEFT_OUT_SHOWN).count() {
            display::note(&format!("{more} more are left out; to list them, leave out --output"));
        }
    }
    listing.missing.iter().for_each(|why| display::note(why));
    let is_written = |file: &&TrialFile| file.kind == FileKind::File && file.left_out.is_none();
    let written = display::counted(listing.files.iter().filter(is_written).count() as u64, "file");
    app.print(&listing, |listing| match &output {
        Some(output) => format!("Wrote {written} to {}.", output.display()),
        None => lists::files(&listing.files),
    })?;
    Ok(if listing.missing.is_empty() { Exit::Fine } else { Exit::Incomplete })
}
