//! An eval's Python functions, as tools, scorers and solvers.

mod check;
mod scorer;
mod solver;
mod tool;

use std::sync::Arc;

use evalq_core::plan::{FunctionKind, Plan, PythonFunction};
use evalq_core::sample::TaskState;
use indexmap::IndexSet;
use serde::Serialize;
use serde_json::json;
use tokio::sync::OnceCell;

pub use self::check::check_functions;
pub(crate) use self::scorer::FunctionScorer;
pub(crate) use self::solver::FunctionSolver;
pub(crate) use self::tool::FunctionBlueprint;
use super::confined::{Confined, EvalFile};
use super::{Interpreter, Pool, Request};
use crate::context::{Asset, TrialContext, TrialError, duration};
use crate::sandboxes::DEFAULT_TIMEOUT;

/// The hosts of one run's functions, which are started on first use.
pub(crate) struct Functions {
    plan: Arc<Plan>,
    pools: OnceCell<Pools>,
}

pub(crate) struct Pools {
    /// For all but solvers.
    pub calls: Pool,
    /// Apart, so that a scorer which hangs does not make every solver in its host start again.
    solvers: Pool,
}

impl Functions {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self { plan, pools: OnceCell::new() }
    }

    /// `fetch` gives the run's asset of that name.
    pub async fn pools<'a, Fetch>(&'a self, fetch: impl Fn(&'a str) -> Fetch) -> Result<&'a Pools, TrialError>
    where
        Fetch: Future<Output = Result<Arc<Asset>, TrialError>>,
    {
        let start = async {
            let launch = confine_run(&self.plan, fetch).await?;
            let pool = |are_solvers: bool| {
                let functions = self.plan.functions().into_iter().filter(|it| it.kind != FunctionKind::Metric);
                let own = functions.filter(|it| (it.kind == FunctionKind::Solver) == are_solvers);
                pool(launch.clone(), own.map(|it| it.function).collect())
            };
            Ok(Pools { calls: pool(false)?, solvers: pool(true)? })
        };
        self.pools.get_or_try_init(|| start).await
    }

    async fn pools_for(&self, trial: &TrialContext) -> Result<&Pools, TrialError> {
        match self.pools.get() {
            Some(pools) => Ok(pools),
            None => trial.clock.pause_for(Box::pin(self.pools(|name| trial.runtime.asset(name)))).await,
        }
    }
}

/// Its host imports each metric when it is called, so that one which fails to import spares the others.
pub(super) async fn pool_for_metrics<'a, Fetch>(
    plan: &'a Plan,
    fetch: impl Fn(&'a str) -> Fetch,
) -> Result<Pool, TrialError>
where
    Fetch: Future<Output = Result<Arc<Asset>, TrialError>>,
{
    Ok(pool(confine_run(plan, fetch).await?, IndexSet::new())?.with_size(1))
}

async fn confine_run<'a, Fetch>(plan: &'a Plan, fetch: impl Fn(&'a str) -> Fetch) -> Result<Confined, TrialError>
where
    Fetch: Future<Output = Result<Arc<Asset>, TrialError>>,
{
    let (mut files, mut assets) = (Vec::new(), Vec::new());
    for name in plan.python.as_ref().map_or(&[][..], |python| &python.files) {
        let asset = fetch(name).await?;
        files.push(EvalFile { name: name.clone(), kind: asset.kind, copy: asset.file.to_path_buf() });
        assets.push(asset);
    }
    confine(files).await.map_err(TrialError::Transient)
}

async fn confine(files: Vec<EvalFile>) -> anyhow::Result<Confined> {
    let interpreter = Interpreter::find().await?;
    tokio::task::spawn_blocking(move || Confined::new(interpreter, &files)).await?
}

/// Its hosts import these functions as they start, which is not charged to any trial.
fn pool(launch: Confined, functions: IndexSet<&str>) -> anyhow::Result<Pool> {
    Pool::new(launch, &json!({"user": Confined::user(), "functions": functions}))
}

#[derive(Serialize)]
struct Params<'a, More> {
    function: &'a str,
    /// The state and the store, as JSON text that the host can parse afresh.
    trial: String,
    #[serde(flatten)]
    more: More,
}

/// A call of `function` on the trial, which is in `state`.
fn request<'a>(
    method: &'static str,
    PythonFunction { function, timeout }: &'a PythonFunction,
    (state, trial): (&TaskState, &TrialContext),
    more: impl Serialize,
) -> Request<'a> {
    let trial = serde_json::to_string(&(state, trial.store())).unwrap_or_default();
    let timeout = Some(timeout.map_or(DEFAULT_TIMEOUT, duration));
    Request { name: function, timeout, ..Request::new(method, &Params { function, trial, more }) }
}
