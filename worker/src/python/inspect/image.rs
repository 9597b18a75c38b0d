//! A host in a sandbox of the image that `--python-image` names. It talks through a port of that sandbox.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use evalq_core::plan::HostImage;
use futures::FutureExt;

use super::hosts::MODULE;
use crate::output;
use crate::python::{Package, Process};
use crate::sandboxes::{Command, Content, Program, Sandbox};

const PACKAGE_FOLDER: &str = "/tmp/evalq-python";
const LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);
/// Puts the connection in place of stdin and stdout, and starts Python again with the remaining arguments.
const CONNECT: &str = "import os, socket, sys
link = socket.create_connection(('127.0.0.1', int(sys.argv[1])))
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
os.dup2(link.fileno(), 0), os.dup2(link.fileno(), 1)
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])";

/// The sandbox ends with the host.
pub async fn start_in_image(sandbox: Sandbox, image: &HostImage) -> anyhow::Result<Process> {
    let package = Package::files().map(|(name, text)| (format!("{PACKAGE_FOLDER}/evalq/{name}"), text.to_owned()));
    for (path, text) in Vec::from_iter(package.chain(image.files.clone())) {
        sandbox.put(None, &path, Content::Bytes(text.into())).await?;
    }
    let (port, mut connections) = sandbox.listen().await?;
    let arguments = Package::arguments(Path::new(PACKAGE_FOLDER), MODULE).map(OsString::into_string);
    let (port, arguments) = (port.to_string(), arguments.iter().flatten().map(String::as_str));
    let line = shlex::try_join(["exec", "python3", "-c", CONNECT, &port].into_iter().chain(arguments))?;
    let run = async move {
        match sandbox.exec(Command { timeout: LIFETIME, ..Command::new(Program::Shell(line)) }).await {
            Ok(done) => {
                format!("Python ended ({})\n{}", output::failure(&done).unwrap_or_default(), output::ending(&done))
            }
            Err(error) => error.to_string(),
        }
    };
    let mut end = run.boxed();
    let connection = tokio::select! {
        connection = connections.recv() => connection.context("the sandbox closed its port")?,
        why = &mut end => return Err(anyhow!(why)),
    };
    let (output, input) = tokio::io::split(connection);
    let end = end.inspect(move |_| drop(connections)).boxed();
    Ok(Process { input: Box::new(input), output: Box::new(output), end, id: None })
}
