//! What must hold of every sample, whether it was made here or uploaded.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use evalq_core::diagnostics::{Diagnostic, excerpt};
use evalq_core::plan::ScorerSpec;
use evalq_core::reading::letters::positions_of_letters;
use evalq_core::reading::numeric;
use evalq_core::reading::pattern::Pattern;
use evalq_core::sample::{Input, Sample};
use evalq_core::transcript::Message;
use indexmap::IndexSet;

use super::MAX_NAME_BYTES;
use super::assets::Assets;
use super::dry_run::DryRun;
use crate::dataset::{Origin, Problem, Renderer, Source, require_content};
use crate::spec::{Eval, Places};

const FORM_ONLY: &str = "set `ignore_target: true` to check only the output's form";

pub(super) struct Checks<'a> {
    eval: &'a Eval,
    renderer: &'a Renderer,
    places: &'a Places,
    ids: Ids,
    /// For the samples that have no override.
    usual: Option<TaskChecks<'a>>,
    overridden: HashSet<String>,
    /// Those that no row is the cause of.
    diagnostics: IndexSet<Diagnostic>,
}

struct TaskChecks<'a> {
    readers_of_target: Vec<(&'a String, &'a ScorerSpec)>,
    bare_patterns: Vec<BarePattern<'a>>,
    dry_run: DryRun<'a>,
}

/// A `regex` scorer with no groups. It compares its match with the target on every row, or on none.
struct BarePattern<'a> {
    name: &'a str,
    pattern: Pattern,
    first_had_target: Option<bool>,
}

impl<'a> BarePattern<'a> {
    fn of((name, scorer): (&'a String, &ScorerSpec)) -> Option<Self> {
        let ScorerSpec::Regex(regex) = scorer else { return None };
        let pattern = regex.compile().ok().filter(|pattern| !regex.ignore_target && !pattern.has_groups())?;
        Some(Self { name, pattern, first_had_target: None })
    }

    fn check(&mut self, sample: &Sample) -> Result<(), String> {
        let name = self.name;
        let targets: Vec<_> = sample.target.all().iter().filter(|target| !target.trim().is_empty()).collect();
        if *self.first_had_target.get_or_insert(!targets.is_empty()) == targets.is_empty() {
            return Err(format!("only some rows have a target for the scorer `{name}`; give all one, or {FORM_ONLY}"));
        }
        match targets.first() {
            Some(first) if !targets.iter().any(|target| self.pattern.can_give(target)) => Err(format!(
                "the pattern of the scorer `{name}` cannot match all of the target `{}`; widen it, or {FORM_ONLY}",
                excerpt(first)
            )),
            _ => Ok(()),
        }
    }
}

impl<'a> Checks<'a> {
    pub fn new(eval: &'a Eval, renderer: &'a Renderer, places: &'a Places) -> Self {
        let (ids, overridden, diagnostics) = Default::default();
        Self { eval, renderer, places, ids, usual: None, overridden, diagnostics }
    }

    /// Also fills in the sample's group and cluster, and copies the files that it needs.
    pub fn check(&mut self, mut sample: Sample, origin: &Origin, assets: &mut Assets) -> Result<Sample, Problem> {
        check_name("id", &sample.id)?;
        self.ids.add(&sample.id, origin)?;
        for input in [&sample.input].into_iter().chain(&sample.later_inputs) {
            // An Inspect task's solver may write the whole prompt.
            if self.eval.inspect.is_none() {
                require_content(input)?;
            }
            check_images(input)?;
        }
        let mut own = None;
        let task = if self.eval.overrides.contains_key(&sample.id) {
            self.overridden.insert(sample.id.clone());
            &mut own
        } else {
            &mut self.usual
        };
        let task = task.get_or_insert_with(|| {
            let (dry_run, problems) = DryRun::new(self.eval, &sample.id, self.renderer, assets);
            self.diagnostics.extend(problems.iter().map(|problem| problem.diagnostic(self.places)));
            let scorers = self.eval.task(&sample.id).scorers.iter();
            let bare_patterns = scorers.clone().filter_map(BarePattern::of).collect();
            let readers = scorers.filter(|(_, scorer)| scorer.needs_target() || matches!(scorer, ScorerSpec::Json(_)));
            TaskChecks { readers_of_target: readers.collect(), bare_patterns, dry_run }
        });
        task.readers_of_target
            .iter()
            .try_for_each(|(name, scorer)| check_target(&sample, self.eval.target.is_none(), name, scorer))?;
        task.bare_patterns.iter_mut().try_for_each(|pattern| pattern.check(&sample))?;
        task.dry_run.run(&mut sample, assets)?;
        sample.group.iter().try_for_each(|group| check_name("group", group))?;
        sample.cluster.iter().try_for_each(|cluster| check_name("cluster", cluster))?;
        Ok(sample)
    }

    /// The errors of the eval itself, and the ids whose overrides were used.
    pub fn finish(self) -> (Vec<Diagnostic>, HashSet<String>) {
        (self.diagnostics.into_iter().collect(), self.overridden)
    }
}

fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.trim().is_empty() {
        Err(format!("the {what} is empty"))
    } else if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        Err(format!(
            "the {what} `{}` must be one line of at most {MAX_NAME_BYTES} bytes, with no control character",
            excerpt(name)
        ))
    } else {
        Ok(())
    }
}

/// Providers cut the text at each image's offset.
fn check_images(input: &Input) -> Result<(), &'static str> {
    let placed = |message: &Message| match message {
        Message::User { content, images } => {
            images.is_sorted_by_key(|image| image.at) && images.iter().all(|image| content.is_char_boundary(image.at))
        }
        _ => true,
    };
    match input {
        Input::Messages(messages) if !messages.iter().all(placed) => Err("an image's `at` is not a place in its text"),
        _ => Ok(()),
    }
}

fn check_target(sample: &Sample, is_default: bool, name: &str, scorer: &ScorerSpec) -> Result<(), String> {
    if let ScorerSpec::Json(json) = scorer {
        let refuse = |why| format!("{why}; for the scorer `{name}`, pass it through `| tojson`, or {FORM_ONLY}");
        return json.expected(&sample.target).map(drop).map_err(refuse);
    }
    let targets = sample.target.all();
    if targets.is_empty() || targets.iter().any(|target| target.trim().is_empty()) {
        let mut columns = sample.row.as_object().into_iter().flat_map(|row| row.keys());
        let has_column = columns.any(|column| column.trim().eq_ignore_ascii_case("target"));
        let hint = match scorer {
            ScorerSpec::Regex(_) => format!(" to compare its groups with; {FORM_ONLY}"),
            _ if is_default && !has_column => "; say where it is, as in `target: \"{{ row.answer }}\"`".into(),
            _ => String::new(),
        };
        return Err(format!("the target is empty or missing, and the scorer `{name}` needs one{hint}"));
    }
    let letters = if sample.choices.is_empty() { usize::MAX } else { sample.choices.len() };
    let are_letters = |target| positions_of_letters(target).is_some_and(|all| all.iter().all(|at| *at < letters));
    let (wrong, expected) = match scorer {
        ScorerSpec::Numeric {} => (targets.iter().find(|target| numeric::target(target).is_none()), "a number"),
        ScorerSpec::Choice {} => (targets.iter().find(|target| !are_letters(target)), "a choice's letter"),
        _ => return Ok(()),
    };
    wrong.map_or(Ok(()), |target| {
        Err(format!("the target `{}` is not {expected}, which the scorer `{name}` needs", excerpt(target)))
    })
}

/// Holds hashes, so that a million ids take 35 MB. Their key is random, so a false match could not happen twice.
#[derive(Default)]
struct Ids {
    hasher: RandomState,
    /// Each id's place in `sources`, and its line.
    first_seen: HashMap<u64, (u32, u32)>,
    sources: Vec<Rc<Source>>,
}

impl Ids {
    fn add(&mut self, id: &str, origin: &Origin) -> Result<(), String> {
        if !self.sources.last().is_some_and(|last| Rc::ptr_eq(last, &origin.source)) {
            self.sources.push(Rc::clone(&origin.source));
        }
        match self.first_seen.entry(self.hasher.hash_one(id)) {
            Entry::Vacant(vacant) => vacant.insert((self.sources.len() as u32 - 1, origin.number as u32)),
            Entry::Occupied(seen) => {
                let (source, number) = *seen.get();
                let first = Origin { source: Rc::clone(&self.sources[source as usize]), number: number as usize };
                return Err(format!("duplicate id `{}`: the row at {first} has it too", excerpt(id)));
            }
        };
        Ok(())
    }
}
