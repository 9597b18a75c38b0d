//! The rest of the store: admission, reading, steering, files, the library, the fleet and migrations.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use evalq_backends::store::{Change, Fact, LogPiece, Owner, Request, Store, Summary, Write};
use evalq_core::checkpoint::{Checkpoint, Files};
use evalq_core::events::transcript;
use evalq_core::files::Blob;
use evalq_core::plan::{Budget, LibraryTool, ToolEntry};
use evalq_core::report::WorkerStatus;
use evalq_core::transcript::Message;
use evalq_core::trial::{RunId, RunState};
use futures::TryStreamExt;
use futures::future::try_join_all;
use indexmap::IndexMap;
use tempfile::{NamedTempFile, TempDir};

use crate::database::{AWKWARD, Database, Place, errored, postgres, sample, scored, sqlite};

const HOUR: Duration = Duration::from_secs(3600);

suite!(
    [postgres, sqlite],
    [
        a_run_is_hidden_until_it_is_whole,
        a_request_makes_one_run,
        runs_are_paged_and_found_by_prefix,
        trials_read_back_in_order,
        a_run_completes_only_with_its_final_summary,
        steering_never_revives_a_cancelled_run,
        a_wait_counts_from_when_a_trial_could_last_start,
        blobs_come_back_whole,
        a_checkpoint_frees_the_files_before_it_and_age_the_last,
        the_files_of_a_retry_expire_too,
        a_copy_outlives_its_original_and_deletion_leaves_nothing,
        work_on_a_large_run_misses_no_stride,
        the_first_value_of_a_fact_stands,
        a_tool_gets_a_version_for_each_change,
        silent_workers_and_leaders_are_replaced,
        a_database_newer_than_the_binary_is_refused,
    ]
);

#[tokio::test(flavor = "multi_thread")]
async fn processes_that_start_together_migrate_once() {
    for place in [Place::postgres(), Place::sqlite()] {
        let stores = try_join_all((0..4).map(|_| place.open())).await.unwrap();
        assert!(stores.iter().all(|store| store.deployment() == stores[0].deployment()));
    }
}

#[tokio::test]
async fn a_database_file_is_private_in_a_folder_of_any_name() {
    let folder = TempDir::with_prefix("a%41 ?#é").unwrap();
    let _store = Store::sqlite(&folder.path().join("evalq.db")).await.unwrap();
    for name in ["evalq.db", "evalq.db-wal"] {
        let file = folder.path().join(name).metadata().unwrap();
        assert!(file.len() > 0 && file.mode() & 0o077 == 0, "{name}: {file:?}");
    }
}

/// To a client, a statement that waits for a lock is the same as a connection that has fallen silent.
#[tokio::test]
async fn no_call_waits_for_ever_on_a_silent_database() {
    let db = postgres().await;
    let (run, copy) = (db.run(1).await, db.hidden_run(1, 1).await);
    db.settle(&run, 0, errored()).await;
    db.store.pause(&run, "").await.unwrap();
    let mut holder = db.connect().await;
    sqlx::raw_sql("BEGIN; LOCK trials IN EXCLUSIVE MODE").execute(&mut holder).await.unwrap();

    let calls = async {
        let retry = db.store.retry(&run);
        tokio::join!(retry, db.store.copy_generations(&run, &copy, 1), db.store.delete_run(&copy))
    };
    let skip_ahead = async {
        let waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'trials'::regclass AND NOT granted";
        let all_wait = async { while db.sql(waiting).await != Some(3) {} };
        tokio::time::timeout(crate::TIMEOUT, all_wait).await.unwrap();
        tokio::time::pause();
    };
    let ((retried, copied, deleted), ()) = tokio::join!(calls, skip_ahead);
    for error in [retried.unwrap_err(), copied.unwrap_err(), deleted.unwrap_err()] {
        assert_eq!(error.to_string(), "the database is not available: no answer");
    }
    tokio::time::resume();
    sqlx::raw_sql("ROLLBACK").execute(&mut holder).await.unwrap();
}

async fn put(db: &Database, run: &RunId, owner: Owner, content: &[u8]) -> Blob {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    db.store.put_blob(run, owner, file.path()).await.unwrap()
}

async fn get(db: &Database, run: &RunId, owner: Owner, blob: &Blob) -> Option<Vec<u8>> {
    db.store.get_blob(run, owner, blob).await.ok().map(|file| std::fs::read(file).unwrap())
}

/// Gives trial 0 a checkpoint with one message and these files.
async fn save_files(db: &Database, run: &RunId, content: &[u8]) -> Blob {
    let (lease, blob) = (db.claim(run, 0).await.lease, put(db, run, Owner::Trial(0), content).await);
    let files = Files::Saved { blob: blob.clone(), whole: true };
    let checkpoint = Checkpoint { events: 1, files, ..Checkpoint::default() };
    let write =
        Write::new(lease, &Change::HandBack, Some(&checkpoint), LogPiece::new(0, &[Message::user(AWKWARD)]).unwrap());
    assert!(db.accepts(run, write).await);
    blob
}

async fn a_run_is_hidden_until_it_is_whole(db: Database) {
    let (store, run) = (&db.store, db.hidden_run(2, 5001).await);
    assert!(store.run(&run).await.unwrap().is_none() && store.runs(None, 9).await.unwrap().is_empty());
    assert!(store.active_runs().await.unwrap().is_empty() && store.runs_to_summarise().await.unwrap().is_empty());
    assert!(store.claim(&[(&run, 0)]).await.unwrap().is_empty());
    assert_eq!(store.leftover_runs(HOUR).await.unwrap(), []);
    db.sql("UPDATE runs SET created_at = 0").await;
    assert_eq!(store.leftover_runs(HOUR).await.unwrap(), std::slice::from_ref(&run));

    assert!(store.open_run(&run, None).await.unwrap());
    assert_eq!(store.leftover_runs(HOUR).await.unwrap(), []);
    assert_eq!(store.active_runs().await.unwrap()[0].traceparent.as_deref(), Some("00-trace"));
    assert_eq!(store.pending(&[(&run, 9999)], 9).await.unwrap().remove(0), [9999, 10_000, 10_001]);
    assert_eq!(db.row(&run).await.header.name, AWKWARD);
    assert_eq!(store.plan(&run).await.unwrap().name, AWKWARD);
}

async fn a_request_makes_one_run(db: Database) {
    let request = Request { key: "key".into(), digest: "digest".into() };
    let runs = [db.hidden_run(1, 1).await, db.hidden_run(1, 1).await];
    let opened = try_join_all(runs.iter().map(|run| db.store.open_run(run, Some(&request)))).await.unwrap();
    assert_ne!(opened[0], opened[1]);
    let (winner, loser) = if opened[0] { (&runs[0], &runs[1]) } else { (&runs[1], &runs[0]) };
    assert_eq!(db.store.run_for_request("key").await.unwrap(), Some((winner.clone(), "digest".into())));

    db.store.cancel(winner).await.unwrap();
    assert!(db.store.open_run(winner, Some(&request)).await.unwrap());
    assert_eq!(db.row(winner).await.state, RunState::Cancelled);
    for run in &runs {
        assert!(db.store.delete_run(run).await.unwrap());
    }
    assert_eq!(db.store.run_for_request("key").await.unwrap(), None);
    assert!(db.store.open_run(loser, None).await.is_err());
}

async fn runs_are_paged_and_found_by_prefix(db: Database) {
    let mut runs = vec![db.run(1).await, db.run(1).await, db.run(1).await];
    db.sql("UPDATE runs SET created_at = 5").await;
    runs.sort_by(|a, b| b.cmp(a));
    let first = db.store.runs(None, 2).await.unwrap();
    let second = db.store.runs(first.last(), 2).await.unwrap();
    assert!(first.iter().chain(&second).map(|run| &run.id).eq(&runs));
    assert_eq!(db.store.runs_by_prefix(&runs[0].0[..11]).await.unwrap(), runs[..1]);
    assert_eq!(db.store.runs_by_prefix("%").await.unwrap(), []);
}

async fn trials_read_back_in_order(db: Database) {
    let run = db.hidden_run(20, 3).await;
    db.store.open_run(&run, None).await.unwrap();
    db.settle(&run, 4, scored(0.1 + 0.2)).await;
    let row = db.row(&run).await;
    assert_eq!(db.store.trials_of(&row, &sample(1).id).await.unwrap(), Some(3..6));
    assert_eq!(db.store.trials_of(&row, "a").await.unwrap(), None);
    assert_eq!(db.store.samples(&run, 18..25).await.unwrap(), [sample(18), sample(19)]);

    let scores = db.store.score_rows(&row, 4..5).await.unwrap().remove(0);
    assert_eq!((scores.values["right"], scores.fingerprint), (Some(0.1 + 0.2), i64::MIN + 1));
    assert_eq!((scores.sample_id, scores.group), (sample(1).id, sample(1).group));
    let records = db.store.pages(row, 4..60, |page| Vec::from_iter(page.into_iter().map(|trial| trial.record)));
    let records = records.try_concat().await.unwrap();
    assert_eq!(records[0].outcome.output, AWKWARD);
    let expected = (4..60).map(|trial| (sample(trial / 3).id, trial as u32 % 3 + 1));
    assert!(records.into_iter().map(|record| (record.sample_id, record.epoch)).eq(expected));
}

async fn a_run_completes_only_with_its_final_summary(db: Database) {
    let run = db.run(2).await;
    let save = async |revision: i64| {
        let summary = Summary { problems: vec![revision.to_string()], ..Summary::default() };
        db.store.save_summaries(&[(&run, revision, summary)]).await.unwrap();
        let row = db.row(&run).await;
        (row.state, row.summary_is_current, row.summary.unwrap().problems[0].parse::<i64>().unwrap())
    };
    db.settle(&run, 0, scored(1.)).await;
    let early = db.row(&run).await.revision;
    db.settle(&run, 1, errored()).await;
    let last = db.row(&run).await.revision;
    assert_eq!(save(early).await, (RunState::Running, false, early));
    assert_eq!(db.store.runs_to_summarise().await.unwrap()[0].id, run);
    assert_eq!(save(last).await, (RunState::Completed, true, last));
    assert_eq!(save(early).await, (RunState::Completed, true, last));
    assert!(db.store.runs_to_summarise().await.unwrap().is_empty());

    db.store.retry(&run).await.unwrap();
    assert_eq!(save(last).await, (RunState::Running, false, last));
}

async fn steering_never_revives_a_cancelled_run(db: Database) {
    let (run, budget) = (db.run(2).await, Budget { tokens: Some(5), cost: Some(0.5) });
    db.settle(&run, 0, errored()).await;
    db.store.pause(&run, AWKWARD).await.unwrap();
    db.store.pause(&run, "later").await.unwrap();
    assert_eq!(db.row(&run).await.reason.as_deref(), Some(AWKWARD));
    db.store.resume(&run, &budget).await.unwrap();
    let row = db.row(&run).await;
    assert_eq!((row.state, row.reason, row.budget), (RunState::Running, None, budget));

    db.store.cancel(&run).await.unwrap();
    db.store.pause(&run, "late").await.unwrap();
    db.store.resume(&run, &budget).await.unwrap();
    assert_eq!(db.store.retry(&run).await.unwrap(), 0);
    assert_eq!(
        (db.row(&run).await.state, db.store.pending(&[(&run, 0)], 9).await.unwrap().remove(0)),
        (RunState::Cancelled, vec![1])
    );
}

async fn a_wait_counts_from_when_a_trial_could_last_start(db: Database) {
    let run = db.run(2).await;
    // Says how many trials wait and for how many hours, and then lets two hours pass.
    let look = async || {
        let backlog = db.store.backlog().await.unwrap().remove(0);
        for table in ["runs", "trials"] {
            db.sql(&format!("UPDATE {table} SET ready_at = ready_at - 7200000")).await;
        }
        (backlog.trials, backlog.oldest_wait.as_secs() / 3600)
    };
    assert_eq!(look().await, (2, 0));
    db.settle(&run, 0, Change::HandBack).await;
    assert_eq!(look().await, (2, 2));
    db.store.pause(&run, "").await.unwrap();
    db.store.resume(&run, &Budget::default()).await.unwrap();
    assert_eq!(look().await, (2, 0));

    db.settle(&run, 1, errored()).await;
    db.claim(&run, 0).await;
    assert_eq!(look().await, (0, 0));
    db.lose_workers().await;
    assert_eq!(look().await, (1, 0));
    db.claim(&run, 0).await;
    db.store.retry(&run).await.unwrap();
    assert_eq!(look().await, (1, 0));
}

async fn blobs_come_back_whole(db: Database) {
    let run = db.run(1).await;
    for size in [0, 1, 1 << 20, (2 << 20) + 1] {
        let content: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
        let blob = put(&db, &run, Owner::Eval, &content).await;
        assert_eq!(put(&db, &run, Owner::Eval, &content).await, blob);
        assert!(get(&db, &run, Owner::Eval, &blob).await == Some(content), "{size}");
    }
}

async fn a_checkpoint_frees_the_files_before_it_and_age_the_last(db: Database) {
    let run = db.run(2).await;
    let for_retry = put(&db, &run, Owner::Trial(1), b"errored").await;
    db.settle(&run, 1, errored()).await;
    let asset = put(&db, &run, Owner::Eval, b"asset").await;
    let (old, new) = (save_files(&db, &run, b"old").await, save_files(&db, &run, b"new").await);
    db.store.cancel(&run).await.unwrap();
    db.store.expire_files(HOUR).await.unwrap();
    assert_eq!(get(&db, &run, Owner::Trial(0), &old).await, None);
    assert_eq!(get(&db, &run, Owner::Trial(0), &new).await.unwrap(), b"new");

    db.sql("UPDATE runs SET finished_at = 0").await;
    db.store.expire_files(HOUR).await.unwrap();
    assert_eq!((get(&db, &run, Owner::Trial(0), &new).await, db.row(&run).await.keeps_files), (None, false));
    assert_eq!(get(&db, &run, Owner::Eval, &asset).await.unwrap(), b"asset");
    assert_eq!(get(&db, &run, Owner::Trial(1), &for_retry).await.unwrap(), b"errored");
}

async fn the_files_of_a_retry_expire_too(db: Database) {
    let run = db.run(2).await;
    let expire = async || {
        db.sql("UPDATE runs SET state = 'completed', finished_at = 0").await;
        db.store.expire_files(HOUR).await.unwrap();
    };
    let kept = async || (db.store.has_files(&run, 0).await.unwrap(), db.store.has_files(&run, 1).await.unwrap());
    put(&db, &run, Owner::Logs(0), b"first").await;
    db.settle(&run, 0, scored(1.)).await;
    db.settle(&run, 1, errored()).await;
    expire().await;

    assert_eq!(db.store.retry(&run).await.unwrap(), 1);
    put(&db, &run, Owner::Logs(1), b"retried").await;
    db.settle(&run, 1, scored(1.)).await;
    assert_eq!((kept().await, db.row(&run).await.keeps_files), ((false, true), false));
    expire().await;
    assert_eq!((kept().await, db.row(&run).await.keeps_files), ((false, false), false));
}

async fn a_copy_outlives_its_original_and_deletion_leaves_nothing(db: Database) {
    let (original, copy) = (db.run(2).await, db.hidden_run(2, 1).await);
    let (asset, files) = (put(&db, &original, Owner::Eval, b"asset").await, save_files(&db, &original, b"files").await);
    db.store.get_or_insert_fact(&original, Fact::Image, "debian", &7).await.unwrap();
    db.store.copy_generations(&original, &copy, 2).await.unwrap();
    db.store.open_run(&copy, None).await.unwrap();
    let delete = async |run| {
        assert!(!db.store.delete_run(run).await.unwrap(), "it is running");
        db.store.cancel(run).await.unwrap();
        assert!(!db.store.delete_leftover(run).await.unwrap(), "it was admitted");
        assert!(db.store.delete_run(run).await.unwrap());
    };
    delete(&original).await;

    let claim = db.claim(&copy, 0).await;
    assert_eq!(
        transcript(db.store.history(&copy, 0, claim.checkpoint.events).await.unwrap()),
        [Message::user(AWKWARD)]
    );
    assert_eq!(get(&db, &copy, Owner::Trial(0), &files).await.unwrap(), b"files");
    assert_eq!(get(&db, &copy, Owner::Eval, &asset).await.unwrap(), b"asset");
    assert_eq!(db.store.fact(&copy, Fact::Image, "debian").await.unwrap(), Some(7));
    delete(&copy).await;
    assert!(
        !db.accepts(
            &copy,
            Write::new(claim.lease, &scored(1.), None, LogPiece::new(1, &[Message::user("late")]).unwrap())
        )
        .await
    );
    for table in ["runs", "plans", "samples", "trials", "history", "blobs", "facts"] {
        assert_eq!(db.sql(&format!("SELECT count(*) FROM {table}")).await, Some(0), "{table}");
    }
}

async fn work_on_a_large_run_misses_no_stride(db: Database) {
    let (run, copy) = (db.hidden_run(1, 10_001).await, db.hidden_run(1, 10_001).await);
    db.store.open_run(&run, None).await.unwrap();
    for trial in [0, 9999, 10_000] {
        let write = Write::new(
            db.claim(&run, trial).await.lease,
            &errored(),
            None,
            LogPiece::new(0, &[Message::user("")]).unwrap(),
        );
        assert!(db.accepts(&run, write).await);
    }
    db.sql("INSERT INTO chunks (hash, place, object) VALUES ('root', 'links', '')").await;
    db.sql(&format!(
        "INSERT INTO blobs SELECT run, n / 300, CAST(n AS TEXT), 'root' FROM trials WHERE run = '{run}' AND n < 700"
    ))
    .await;
    let count = async |table| db.sql(&format!("SELECT count(*) FROM {table}")).await.unwrap();

    db.store.copy_generations(&run, &copy, 10_001).await.unwrap();
    assert_eq!((count("history").await, count("blobs").await), (6, 1400));
    assert_eq!((db.store.retry(&run).await.unwrap(), db.row(&run).await.trials.errored), (3, 0));
    assert!(db.store.delete_run(&copy).await.unwrap());
    assert_eq!((count("trials").await, count("history").await, count("blobs").await), (10_001, 3, 700));
}

async fn the_first_value_of_a_fact_stands(db: Database) {
    let (run, values) = (db.run(1).await, [1, 2, 3, 4]);
    let race = values.iter().map(|value| db.store.get_or_insert_fact(&run, Fact::Image, AWKWARD, value));
    let settled = try_join_all(race).await.unwrap();
    assert_eq!(settled, [settled[0]; 4]);
    assert_eq!(db.store.facts(&run, Fact::Image).await.unwrap(), [(AWKWARD.to_string(), settled[0])]);
    assert_eq!(db.store.fact::<i32>(&run, Fact::Note, AWKWARD).await.unwrap(), None);
}

async fn a_tool_gets_a_version_for_each_change(db: Database) {
    let tool = |script: &str| LibraryTool { entry: ToolEntry::default(), script: Some(script.into()) };
    let push = async |key: &str, script: &str| {
        db.store.push_tools(&IndexMap::from([(key.into(), tool(script))])).await.map(|pushed| pushed[0].version)
    };
    for (key, script, version) in [("a", AWKWARD, 1), ("a", AWKWARD, 1), ("a", "new", 2), ("A", "other", 1)] {
        assert_eq!(push(key, script).await.unwrap(), version);
    }
    let mut raced = try_join_all(["x", "y", "z"].map(|script| push("a", script))).await.unwrap();
    raced.sort_unstable();
    assert_eq!(raced, [3, 4, 5]);

    assert_eq!(db.store.library_tool("a", Some(1)).await.unwrap().unwrap().tool, tool(AWKWARD));
    assert_eq!(db.store.library_tool("a", None).await.unwrap().unwrap().version, 5);
    assert!(db.store.library_tool("a", Some(6)).await.unwrap().is_none());
    let mut all: Vec<_> = db.store.library().await.unwrap().into_iter().map(|tool| (tool.key, tool.version)).collect();
    all.sort();
    assert_eq!(all, [("A".into(), 1), ("a".into(), 5), ("web_search".into(), 1)]);
}

async fn silent_workers_and_leaders_are_replaced(db: Database) {
    for id in ["alive", "alive", "retired", "silent"] {
        let (host, version, capabilities, holding, queues, waiting, stands_aside, failing) = Default::default();
        let worker = WorkerStatus {
            id: id.into(),
            host,
            version,
            concurrency: 1,
            sandboxes: 1,
            capabilities,
            holding,
            waiting,
            queues,
            stands_aside,
            failing,
        };
        db.store.announce_worker(&worker).await.unwrap();
    }
    db.store.retire_worker("retired").await.unwrap();
    db.sql("UPDATE workers SET seen_at = seen_at - 60000 WHERE id = 'silent'").await;
    assert!(db.store.workers().await.unwrap().iter().map(|worker| &worker.id).eq(["alive"]));

    let turns = [("a", HOUR, true), ("b", HOUR, false), ("a", Duration::ZERO, true), ("b", HOUR, true)];
    for (coordinator, term, leads) in turns {
        assert_eq!(db.store.lead(coordinator, term).await.unwrap(), leads);
    }
}

async fn a_database_newer_than_the_binary_is_refused(db: Database) {
    assert_eq!(db.open_again().await.unwrap().deployment(), db.store.deployment());
    db.sql("INSERT INTO migrations VALUES (1000)").await;
    let error = db.open_again().await.err().unwrap().to_string();
    assert!(error.contains("older than its database"), "{error}");
}
