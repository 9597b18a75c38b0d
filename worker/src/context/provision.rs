//! Starting a sandbox as the eval describes it: its image, variables, files and set-up.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use evalq_core::files::{AssetKind, asset_name};
use evalq_core::plan::{FileSource, Files, Phase, SandboxKind, SandboxSpec, Source, Template, VolumeContent};
use evalq_core::sample::TaskState;
use evalq_evalfile::submission::gap_in;
use evalq_evalfile::template::{Context, Templates, is_template};
use indexmap::IndexMap;

use super::{Asset, Clock, EventLog, SandboxHost, TrialError, duration};
use crate::output;
use crate::sandboxes::{Command, Content, Program, Sandbox};

const SETUP_TIMEOUT: Duration = Duration::from_secs(1800);

/// Who gets files. The default is the sandbox's own user, in its main container.
#[derive(Clone, Copy, Default)]
pub struct Recipient<'a> {
    pub service: Option<&'a str>,
    pub user: Option<&'a str>,
}

/// Makes sandboxes, and what goes into them, for one sample.
pub struct Provisioner<'a> {
    pub runtime: &'a dyn SandboxHost,
    pub templates: &'a Templates,
    pub clock: &'a Clock,
    pub log: &'a EventLog,
    /// The agent's.
    pub spec: &'a SandboxSpec,
    pub state: &'a TaskState,
}

impl Provisioner<'_> {
    pub fn render(&self, template: &str, context: &Context) -> Result<String, TrialError> {
        self.templates.render(template, context).map_err(|error| TrialError::of_template(error, template))
    }

    /// Fetching it is off the trial's clock, since the store may be away.
    pub async fn asset(&self, path: &str) -> Result<Arc<Asset>, TrialError> {
        self.clock.pause_for(self.runtime.asset(path)).await
    }

    /// So that an image, a variable or a limit which cannot be had costs no model call.
    pub async fn check(&self) -> Result<(), TrialError> {
        let spec = self.spec;
        spec.pass_env.iter().try_for_each(|name| self.passed(name).map(drop))?;
        self.runtime.check_sandbox(spec).await?;
        if spec.kind() == SandboxKind::Image {
            Box::pin(self.resolve(spec)).await?;
        }
        Ok(())
    }

    /// The state as it was at the start, so that every sandbox of a trial is made alike.
    fn starting_context(&self) -> Context {
        Context::new(&self.state.at_start())
    }

    async fn resolve(&self, spec: &SandboxSpec) -> Result<SandboxSpec, TrialError> {
        let (context, timeout) = (self.starting_context(), spec.build_timeout.map(duration));
        let mut spec = SandboxSpec { pass_env: self.spec.pass_env.clone(), ..spec.clone() };
        let services = spec.services.values_mut();
        let services =
            services.map(|it| (&mut it.image, &mut it.build, &it.build_options, &mut it.env, &mut it.volumes));
        let main = (&mut spec.image, &mut spec.build, &spec.build_options, &mut spec.env, &mut spec.volumes);
        let containers: Vec<_> = services.chain([main]).collect();
        for (image, build, options, env, volumes) in containers {
            for volume in volumes.values_mut() {
                let Some(path) = &mut volume.path else { continue };
                *path = asset_name(&self.render(path, &context)?);
                let asset = self.asset(path).await?;
                volume.content = Some(VolumeContent { file: asset.file.to_path_buf(), kind: asset.kind });
            }
            *env = self.render_env(env, &context)?.into_iter().collect();
            *image = match (image.take(), build.take()) {
                (Some(name), _) => Some(self.runtime.image(&self.render(&name, &context)?).await?),
                (None, Some(folder)) => {
                    Some(self.runtime.built_image(&self.render(&folder, &context)?, options, timeout).await?)
                }
                (None, None) => None,
            };
        }
        Ok(spec)
    }

    pub fn render_env(
        &self,
        env: &IndexMap<String, Template>,
        context: &Context,
    ) -> Result<Vec<(String, String)>, TrialError> {
        let fill = |text: &String| {
            // Never both, or a row or the model could ask for a variable.
            if is_template(text) {
                return self.render(text, context);
            }
            let mut pieces = text.split("${");
            let head = pieces.next().unwrap_or_default().to_owned();
            pieces.try_fold(head, |filled, piece| match piece.split_once('}') {
                Some((name, rest)) if self.spec.pass_env.iter().any(|passed| passed == name) => {
                    Ok(filled + &self.passed(name)? + rest)
                }
                _ => Ok(filled + "${" + piece),
            })
        };
        env.iter().map(|(name, value)| Ok((name.clone(), fill(value)?))).collect()
    }

    /// A run holds only the names in `pass_env`. The values are the worker's.
    fn passed(&self, name: &str) -> Result<String, TrialError> {
        let missing = || TrialError::Pause(format!("the variable {name} is not set where the trials run"));
        self.runtime.variable(name)?.ok_or_else(missing)
    }

    /// A sandbox that holds only its image, and has the network for set-up.
    pub async fn start_bare(&self, spec: &SandboxSpec) -> Result<Sandbox, TrialError> {
        // Boxed, since it is large, and every caller would hold copies of it.
        let start = Box::pin(async { self.runtime.start_sandbox(&self.resolve(spec).await?).await });
        let sandbox = start.await.map_err(|error| error.outside("the sandbox"))?;
        self.clock.leave_out(sandbox.cpu_wait());
        self.log.watch(sandbox.refusals());
        Ok(sandbox)
    }

    /// A sandbox as the agent first finds it.
    pub async fn start_fresh(&self, spec: &SandboxSpec) -> Result<Sandbox, TrialError> {
        let sandbox = self.start_bare(spec).await?;
        let prepare = async {
            self.put_files(&sandbox, Recipient::default(), &spec.files, &self.starting_context(), |_| true).await?;
            if let Some(setup) = &spec.setup {
                run_or_fail(&sandbox, "setup", Command::new(Program::Shell(setup.clone()))).await?;
            }
            sandbox.wait_until_healthy(None, spec.healthcheck.as_ref()).await?;
            Ok::<_, TrialError>(())
        };
        prepare.await.map_err(|error| error.outside("setting up the sandbox"))?;
        sandbox.enter(Phase::Agent);
        Ok(sandbox)
    }

    pub async fn program(&self, source: &Source) -> Result<Program, TrialError> {
        let (path, content) = match source {
            Source::Shell(text) => return Ok(Program::Shell(text.clone())),
            Source::Stored { path, text } => (path, text.clone().into_bytes()),
            Source::Asset(path) => {
                let content = tokio::fs::read(&self.asset(path).await?.file).await;
                (path, content.with_context(|| path.clone()).map_err(TrialError::Transient)?)
            }
        };
        Ok(Program::Script { name: file_name(path).into(), content: content.into() })
    }

    /// A folder replaces the one at its destination, with all that it holds, unless `adds_to` says otherwise. A file
    /// goes into a destination that can only be meant as a folder.
    pub async fn put_files(
        &self,
        sandbox: &Sandbox,
        Recipient { service, user }: Recipient<'_>,
        files: &Files,
        context: &Context,
        adds_to: impl Fn(&str) -> bool,
    ) -> Result<(), TrialError> {
        for (destination, source) in files {
            let is_folder =
                destination.ends_with('/') || [".", "/tmp"].iter().any(|work| sandbox.is_within(work, destination));
            let template = match source {
                FileSource::Path { path } => path,
                FileSource::Text(_) if is_folder => {
                    return Err(TrialError::permanent(format!(
                        "`{destination}` in `files` is a folder; add the file's name"
                    )));
                }
                FileSource::Text(text) => {
                    let content = Content::Bytes(self.render(text, context)?.into());
                    sandbox.put_as(user, service, destination, content).await?;
                    continue;
                }
            };
            let path = self.render(template, context)?;
            let has_gap =
                is_template(template) && gap_in(&path, template, self.templates, &self.state.at_start()).is_some();
            let asset = match self.asset(&path).await {
                // An empty cell means no file, even where the folder that is left was sent for another key.
                Ok(asset) if has_gap && asset.kind == AssetKind::Folder => continue,
                Err(TrialError::Permanent(_)) if has_gap => continue,
                asset => asset?,
            };
            let mut destination = destination.clone();
            let content = match asset.kind {
                AssetKind::File { executable } => {
                    if is_folder {
                        destination = format!("{}/{}", destination.trim_end_matches('/'), file_name(&path));
                    }
                    Content::File { path: asset.file.to_path_buf(), executable }
                }
                AssetKind::Folder if adds_to(&destination) => Content::Additions(asset.file.to_path_buf()),
                AssetKind::Folder => Content::Folder(asset.file.to_path_buf()),
            };
            sandbox.put_as(user, service, &destination, content).await?;
        }
        Ok(())
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Goes on setting up the agent's sandbox, with the network for that.
pub async fn prepare_with(sandbox: &Sandbox, name: &str, command: Command) -> Result<(), TrialError> {
    sandbox.in_phase(Phase::Setup, run_or_fail(sandbox, name, command)).await
}

/// Runs a command that the trial cannot do without. Its failure is no fault of the model's.
async fn run_or_fail(sandbox: &Sandbox, name: &str, command: Command) -> Result<(), TrialError> {
    let done = sandbox.exec(Command { timeout: SETUP_TIMEOUT, ..command }).await?;
    match output::failure(&done) {
        Some(failure) => Err(TrialError::transient(format!("`{name}` failed ({failure}): {}", output::ending(&done)))),
        None => Ok(()),
    }
}
