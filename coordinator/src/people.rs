//! Who is asking, which runs are theirs, and whether they may still spend.

use evalq_backends::store::{Request, RunRow, TokenRow};
use evalq_core::plan::Plan;

use crate::Coordinator;
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Caller {
    /// Has the coordinator's own token, or uses the embedded engine.
    #[default]
    Operator,
    /// Has the read token or the viewer's link, and so owns nothing.
    Reader,
    /// Has the token of this name.
    Person(String),
}

/// Who asks for a new run, and with which options.
#[derive(Clone, Debug, Default)]
pub struct Submitter {
    pub caller: Caller,
    pub priority: i32,
    /// The runs whose replies it reuses.
    pub reuse: Vec<String>,
    pub request: Option<Request>,
}

impl Caller {
    /// As runs store it.
    pub(crate) fn name(&self) -> &str {
        if let Self::Person(name) = self { name } else { "" }
    }

    pub(crate) fn must_be_operator(&self, action: &str) -> Result<()> {
        match self {
            Self::Operator => Ok(()),
            _ => Err(Error::Forbidden(format!("only the operator may {action}"))),
        }
    }

    pub(crate) fn must_own(&self, run: &RunRow) -> Result<()> {
        match (self, run.owner.as_str()) {
            (Self::Operator, _) => Ok(()),
            (Self::Person(name), owner) if name == owner => Ok(()),
            (_, "") => Err(Error::Forbidden(format!("run {} is the operator's, who alone may change it", run.id))),
            (_, owner) => Err(Error::Forbidden(format!(
                "run {} belongs to `{owner}`, who alone with the operator may change it",
                run.id
            ))),
        }
    }
}

impl Coordinator {
    /// As [`Coordinator::find`], and `latest` is the caller's newest run. A reader's is anybody's.
    pub async fn find_for(&self, caller: &Caller, name: &str) -> Result<RunRow> {
        if name != "latest" {
            return self.find(name).await;
        }
        let latest = match caller {
            Caller::Reader => self.store.runs(None, 1).await?.pop().map(|run| run.id),
            _ => self.store.latest_run_of(caller.name()).await?,
        };
        match latest {
            Some(id) => self.find(&id.0).await,
            None if self.store.runs(None, 1).await?.is_empty() => Err(Error::NotFound("there are no runs yet".into())),
            None => Err(Error::NotFound("`latest` is your own newest run, and you have none yet".into())),
        }
    }

    /// The owner's token, unless it has reached its limit. The operator has none.
    pub(crate) async fn token_with_credit(&self, owner: &str) -> Result<Option<TokenRow>> {
        let token = if owner.is_empty() { None } else { self.store.token(owner).await? };
        match token.as_ref().and_then(TokenRow::exhausted) {
            Some(why) => Err(Error::Forbidden(why)),
            None => Ok(token),
        }
    }
}

/// Refuses a plan whose calls would not count towards the token's cost limit.
pub(crate) fn check_prices(token: &TokenRow, plan: &Plan) -> Result<()> {
    match plan.models().into_iter().find(|model| token.limit.cost.is_some() && plan.lacks_price_for(model)) {
        Some(model) => Err(Error::Forbidden(format!(
            "`{}` has a cost limit, so a run needs a price for `{model}` when it is submitted; the operator can give \
             one under [prices.\"{model}\"] in the coordinator's evalq.toml",
            token.name
        ))),
        None => Ok(()),
    }
}
