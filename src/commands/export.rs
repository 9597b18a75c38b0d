//! `export`: writes a run to a file, a folder or standard output.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use evalq_coordinator::export::ExportFormat;
use serde_json::json;

use super::read::copy_output;
use super::unpack::unpack;
use crate::app::App;
use crate::client::ApiCall;
use crate::display;
use crate::exit::{Failure, Outcome};

pub async fn export(app: &App, run: &str, format: Option<ExportFormat>, output: Option<PathBuf>) -> Outcome {
    let extension = output.as_ref().and_then(|output| output.extension()?.to_str()).unwrap_or("csv").to_lowercase();
    let unknown =
        |why: String| Failure::bad_input(format!("{why}; pass --format, or use `evalq results` for JSON Lines"));
    let format = format.map_or_else(|| extension.parse().map_err(unknown), Ok)?;
    let client = app.client().await?;
    let run = client.status(run).await?;
    if run.partial {
        display::note("the run is not finished, so this is only a part of it");
    }
    let is_folder = format == ExportFormat::Atif;
    let ending = if is_folder { "-atif".into() } else { format!(".{}", format.extension()) };
    let output = output.unwrap_or_else(|| format!("{}{ending}", run.id).into());
    let content =
        async || client.stream(ApiCall::get(&["runs", &run.id.0, "export"]).query([("format", format)])).await;
    let unwritable = |error| Failure::bad_input(format!("cannot write {}: {error}", output.display()));
    if output == Path::new("-") {
        return copy_output(content().await?, tokio::io::stdout()).await;
    }
    let report = || {
        let written = json!({"id": run.id, "format": format, "output": output.to_string_lossy()});
        app.print(&written, |_| format!("Wrote {}.", output.display()))
    };
    if is_folder {
        return unpack(content().await?, &output).and_then(|()| report());
    }
    if output.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        // A link, a device or a pipe is written to, not replaced.
        return copy_output(content().await?, tokio::fs::File::create(&output).await.map_err(unwritable)?).await;
    }
    // A file that was already there stays whole until the new one is.
    let folder = std::path::absolute(&output)?.parent().map(Path::to_owned).unwrap_or_default();
    std::fs::create_dir_all(&folder).map_err(unwritable)?;
    let file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(folder)
        .map_err(unwritable)?;
    copy_output(content().await?, tokio::fs::File::from_std(file.reopen()?)).await?;
    file.persist(&output).map_err(|error| unwritable(error.error))?;
    report()
}
