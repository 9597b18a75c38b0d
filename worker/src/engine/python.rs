//! Finds out which runs this worker's Python can take: those whose packages it has in the submitter's versions.

use std::collections::HashMap;
use std::time::Duration;

use evalq_backends::store::{self, with_retry};
use evalq_core::lane;
use evalq_core::plan::PythonSpec;
use evalq_core::trial::RunId;
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Host;
use crate::python::Interpreter;

const POLL: Duration = Duration::from_millis(200);
/// Packages may be installed while the worker runs.
const RECHECK: Duration = Duration::from_secs(10);

/// By active run: its need, whether that is met, and when that was found.
#[derive(Default)]
pub struct PythonNeeds(Mutex<HashMap<RunId, Checked>>);

#[derive(Clone)]
struct Checked {
    need: String,
    verdict: Result<(), String>,
    at: Instant,
}

impl PythonNeeds {
    pub fn met(&self) -> Vec<String> {
        let mut needs =
            Vec::from_iter(self.0.lock().values().filter(|it| it.verdict.is_ok()).map(|it| it.need.clone()));
        needs.sort_unstable();
        needs.dedup();
        needs
    }

    pub fn refusals(&self) -> IndexMap<RunId, String> {
        self.0.lock().iter().filter_map(|(run, it)| Some((run.clone(), it.verdict.clone().err()?))).collect()
    }
}

/// An error says what this machine lacks.
pub async fn check(python: &PythonSpec) -> Result<(), String> {
    let interpreter = Interpreter::find().await.map_err(|error| format!("{error:#}"))?;
    let differences = interpreter.differences(&python.packages);
    differences.map_or(Ok(()), |differences| Err(format!("the run was submitted with other packages: {differences}")))
}

/// The embedded engine has checked its own runs before admitting them.
pub async fn follow(host: &Host) {
    while host.services.scope.is_fleet() {
        if let Err(error) = check_active_runs(host).await {
            tracing::error!("{error}");
        }
        sleep(POLL).await;
    }
}

async fn check_active_runs(host: &Host) -> store::Result<()> {
    let (active, mut checked) = (with_retry(|| host.services.active_runs()).await?, HashMap::new());
    for run in active {
        let Some(need) = run.lane.needs().find(|need| need.starts_with(lane::PYTHON)) else { continue };
        let known = host.python.0.lock().get(&run.id).filter(|known| known.at.elapsed() < RECHECK).cloned();
        let known = match known {
            Some(known) => known,
            None => {
                let python = with_retry(|| host.services.store.plan(&run.id)).await?.python.unwrap_or_default();
                let verdict = check(&python).await.map_err(|why| format!("on worker {}, {why}", host.id));
                Checked { need: need.into(), verdict, at: Instant::now() }
            }
        };
        checked.insert(run.id, known);
    }
    *host.python.0.lock() = checked;
    let met = host.python.met();
    host.capabilities.send_if_modified(|capabilities| {
        let had = Vec::from_iter(capabilities.extract_if(.., |it| it.starts_with(lane::PYTHON)));
        capabilities.extend(met.iter().cloned());
        had != met
    });
    Ok(())
}
