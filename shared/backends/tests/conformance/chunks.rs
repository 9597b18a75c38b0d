//! Chunks are shared, and collection removes all that nothing needs and nothing else, whatever it races with.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use evalq_backends::objects::{Folder, ObjectError, Objects};
use evalq_backends::store::{Change, LogPiece, Owner, Store, Write, with_retry};
use evalq_core::checkpoint::{Checkpoint, Files};
use evalq_core::events::transcript;
use evalq_core::files::Blob;
use evalq_core::sample::{Input, Sample, StoredSample};
use evalq_core::transcript::{Image, Message};
use evalq_core::trial::RunId;
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tempfile::{NamedTempFile, TempDir};
use tokio::sync::watch;

use crate::database::{Database, postgres, sample, scored, sqlite};

suite!(
    [postgres, sqlite],
    [
        equal_bytes_are_stored_once_and_an_edit_costs_little,
        a_writer_whose_shared_chunks_are_collected_stores_them_again,
        of_two_writers_of_the_same_bytes_the_slower_leaves_nothing,
        a_slow_deletion_never_hits_a_later_copy,
        an_upload_that_collection_gave_up_on_is_made_again,
        what_a_crashed_writer_or_collector_left_is_removed,
        checkpoints_stay_whole_among_writers_and_collectors,
        files_stay_readable_when_an_object_store_is_added_and_no_other_is_taken_for_it,
        a_damaged_object_is_an_error,
        an_image_is_stored_once_and_a_claim_waits_for_it,
    ]
);

const MB: usize = 1 << 20;

/// A folder whose calls wait while it is shut.
struct Gate {
    folder: Folder,
    is_open: watch::Sender<bool>,
    arrivals: watch::Sender<usize>,
    /// Reads pass unless this is set.
    holds_reads: AtomicBool,
}

impl Gate {
    async fn pass(&self) {
        self.arrivals.send_modify(|count| *count += 1);
        self.is_open.subscribe().wait_for(|is_open| *is_open).await.unwrap();
    }

    async fn reached(&self) {
        self.arrivals.subscribe().wait_for(|count| *count > 0).await.unwrap();
    }

    /// Runs `work` up to the gate, then `meanwhile`, then the rest of `work`.
    async fn interleave<T, U>(&self, work: impl Future<Output = T>, meanwhile: impl Future<Output = U>) -> (T, U) {
        tokio::join!(work, async {
            self.reached().await;
            let done = meanwhile.await;
            self.is_open.send_replace(true);
            done
        })
    }

    /// Drops `work` at the gate, as a crash would.
    async fn crash<T>(&self, work: impl Future<Output = T>) {
        tokio::select! {
            _ = work => panic!("it never came to the gate"),
            () = self.reached() => {}
        }
    }
}

#[async_trait]
impl Objects for Gate {
    async fn put(&self, name: &str, content: Bytes) -> Result<(), ObjectError> {
        self.folder.put(name, content.clone()).await?;
        self.pass().await;
        self.folder.put(name, content).await
    }

    async fn get(&self, name: &str) -> Result<Option<Bytes>, ObjectError> {
        if self.holds_reads.load(Ordering::Relaxed) {
            self.pass().await;
        }
        self.folder.get(name).await
    }

    async fn delete(&self, name: &str) -> Result<(), ObjectError> {
        self.pass().await;
        self.folder.delete(name).await
    }
}

/// A database with an object store.
struct Lab {
    db: Database,
    folder: TempDir,
}

impl Lab {
    fn new(mut db: Database) -> Self {
        let folder = TempDir::new().unwrap();
        db.store = db.store.clone().with_objects(Some(Arc::new(Folder(folder.path().into()))));
        Self { db, folder }
    }

    /// As another process, which is held up at the object store.
    fn gated(&self) -> (Store, Arc<Gate>) {
        let (is_open, arrivals, holds_reads) = Default::default();
        let gate = Arc::new(Gate { folder: Folder(self.folder.path().into()), is_open, arrivals, holds_reads });
        (self.db.store.clone().with_objects(Some(gate.clone())), gate)
    }

    fn objects(&self) -> Vec<PathBuf> {
        files_under(self.folder.path())
    }

    fn bytes(&self) -> usize {
        self.objects().iter().map(|file| file.metadata().unwrap().len() as usize).sum()
    }

    async fn holds(&self, run: &RunId, owner: Owner, blob: &Blob, content: &[u8]) -> bool {
        fs::read(self.db.store.get_blob(run, owner, blob).await.unwrap()).unwrap() == content
    }

    async fn delete(&self, run: &RunId) {
        self.db.store.cancel(run).await.unwrap();
        assert!(self.db.store.delete_run(run).await.unwrap());
    }

    async fn collect_past_grace(&self) {
        self.db.sql("UPDATE loose_chunks SET due = 0").await;
        self.db.sql("UPDATE loose_objects SET due = 0").await;
        self.db.store.collect_chunks().await.unwrap();
    }

    async fn is_empty_without(&self, run: &RunId) {
        self.delete(run).await;
        self.collect_past_grace().await;
        for table in ["blobs", "chunks", "chunk_links", "loose_chunks", "loose_objects"] {
            assert_eq!(self.db.sql(&format!("SELECT count(*) FROM {table}")).await, Some(0), "{table}");
        }
        assert_eq!(self.objects(), [""; 0].map(PathBuf::from));
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

async fn put(store: &Store, run: &RunId, owner: Owner, content: &[u8]) -> Blob {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    store.put_blob(run, owner, file.path()).await.unwrap()
}

async fn equal_bytes_are_stored_once_and_an_edit_costs_little(db: Database) {
    let (lab, content) = (Lab::new(db), noise(1, 10 * MB));
    let (store, first, second) = (&lab.db.store, lab.db.run(1).await, lab.db.run(1).await);
    put(store, &first, Owner::Eval, &content).await;
    let edited = [&content[..5 * MB], b"edit", &content[5 * MB..]].concat();
    let blob = put(store, &second, Owner::Trial(0), &edited).await;
    assert!((10 * MB..11 * MB).contains(&lab.bytes()), "{}", lab.bytes());

    lab.delete(&first).await;
    lab.collect_past_grace().await;
    assert!(lab.holds(&second, Owner::Trial(0), &blob, &edited).await);
    assert!(lab.bytes() < 10 * MB + 2000, "{}", lab.bytes());
    lab.is_empty_without(&second).await;
}

async fn a_writer_whose_shared_chunks_are_collected_stores_them_again(db: Database) {
    // In the second case they are in a batch that the writer has already passed.
    let lab = Lab::new(db);
    for size in [MB, 6 * MB] {
        let (old, new, (slow, gate)) = (lab.db.run(1).await, lab.db.run(1).await, lab.gated());
        let content = [noise(1, size), noise(2, MB)].concat();
        put(&lab.db.store, &old, Owner::Eval, &content[..size]).await;
        let collect = async {
            lab.delete(&old).await;
            lab.db.store.collect_chunks().await.unwrap();
            lab.db.sql("SELECT count(*) FROM blobs").await
        };
        let (blob, left) = gate.interleave(put(&slow, &new, Owner::Eval, &content), collect).await;
        assert!(left == Some(0) && lab.holds(&new, Owner::Eval, &blob, &content).await);
        lab.is_empty_without(&new).await;
    }
}

async fn of_two_writers_of_the_same_bytes_the_slower_leaves_nothing(db: Database) {
    let (lab, content) = (Lab::new(db), noise(1, MB));
    let (run, (slow, gate)) = (lab.db.run(2).await, lab.gated());
    let quick = lab.db.open_again().await.unwrap().with_objects(Some(Arc::new(Folder(lab.folder.path().into()))));
    let (slow, quick) = (put(&slow, &run, Owner::Trial(0), &content), put(&quick, &run, Owner::Trial(1), &content));
    let (blob, same) = gate.interleave(slow, quick).await;
    assert!(blob == same && lab.holds(&run, Owner::Trial(0), &blob, &content).await && lab.bytes() < MB + 2000);
}

async fn a_slow_deletion_never_hits_a_later_copy(db: Database) {
    let (lab, content) = (Lab::new(db), noise(1, MB));
    let (old, new, (slow, gate)) = (lab.db.run(1).await, lab.db.run(1).await, lab.gated());
    put(&lab.db.store, &old, Owner::Eval, &content).await;
    lab.delete(&old).await;
    let (collected, blob) =
        gate.interleave(slow.collect_chunks(), put(&lab.db.store, &new, Owner::Eval, &content)).await;
    collected.unwrap();
    assert!(lab.holds(&new, Owner::Eval, &blob, &content).await && lab.bytes() < MB + 2000);
}

async fn an_upload_that_collection_gave_up_on_is_made_again(db: Database) {
    let (lab, content) = (Lab::new(db), noise(1, MB));
    let (run, (slow, gate)) = (lab.db.run(1).await, lab.gated());
    let (blob, ()) = gate.interleave(put(&slow, &run, Owner::Eval, &content), lab.collect_past_grace()).await;
    lab.collect_past_grace().await;
    assert!(lab.holds(&run, Owner::Eval, &blob, &content).await && lab.bytes() < MB + 2000);
    lab.is_empty_without(&run).await;
}

async fn what_a_crashed_writer_or_collector_left_is_removed(db: Database) {
    let lab = Lab::new(db);
    let (old, run, (writer, gate)) = (lab.db.run(1).await, lab.db.run(1).await, lab.gated());
    gate.crash(put(&writer, &run, Owner::Eval, b"one chunk")).await;
    lab.db.store.collect_chunks().await.unwrap();
    assert_eq!(lab.objects().len(), 1, "its writer may be alive");

    put(&lab.db.store, &old, Owner::Eval, &noise(1, MB)).await;
    lab.delete(&old).await;
    let (collector, gate) = lab.gated();
    gate.crash(collector.collect_chunks()).await;
    // A writer that outlives its run.
    put(&lab.db.store, &old, Owner::Trial(0), &noise(2, MB)).await;
    lab.is_empty_without(&run).await;
}

async fn checkpoints_stay_whole_among_writers_and_collectors(db: Database) {
    const TRIALS: i64 = 4;
    let (lab, pieces) = (Lab::new(db), [1, 2, 3].map(|seed| noise(seed, MB / 2)));
    let (store, run, is_done) = (&lab.db.store, lab.db.run(TRIALS).await, AtomicBool::new(false));
    let work = async |trial: i64| {
        let (lease, mut random) = (lab.db.claim(&run, trial).await.lease, StdRng::seed_from_u64(trial as u64));
        for _ in 0..15 {
            let content = [(); 2].map(|()| &pieces[random.random_range(0..pieces.len())][..]).concat();
            let blob = put(store, &run, Owner::Trial(trial), &content).await;
            let checkpoint =
                Checkpoint { files: Files::Saved { blob: blob.clone(), whole: true }, ..Checkpoint::default() };
            let write = Write::new(lease, &Change::Progress, Some(&checkpoint), LogPiece::default());
            assert!(lab.db.accepts(&run, write).await);
            assert!(lab.holds(&run, Owner::Trial(trial), &blob, &content).await);
        }
    };
    let collect = async || {
        while !is_done.load(Ordering::Relaxed) {
            with_retry(|| store.collect_chunks()).await.unwrap();
        }
    };
    let writers = async {
        join_all((0..TRIALS).map(work)).await;
        is_done.store(true, Ordering::Relaxed);
    };
    tokio::join!(writers, collect(), collect());
    assert_eq!(lab.db.sql("SELECT count(*) FROM blobs").await, Some(TRIALS));
    lab.is_empty_without(&run).await;
}

async fn files_stay_readable_when_an_object_store_is_added_and_no_other_is_taken_for_it(db: Database) {
    let (run, without, before, after) = (db.run(1).await, db.store.clone(), noise(1, MB), noise(2, MB));
    let old = put(&without, &run, Owner::Eval, &before).await;
    let lab = Lab::new(db);
    let new = put(&lab.db.store, &run, Owner::Eval, &after).await;
    assert!(lab.holds(&run, Owner::Eval, &old, &before).await && lab.holds(&run, Owner::Eval, &new, &after).await);
    lab.db.store.confirm_objects().await.unwrap();

    let error = without.get_blob(&run, Owner::Eval, &new).await.unwrap_err().to_string();
    assert!(error.contains("`blob_url` is not set") && without.confirm_objects().await.is_err(), "{error}");
    let (elsewhere, file) = (TempDir::new().unwrap(), NamedTempFile::new().unwrap());
    let other = without.with_objects(Some(Arc::new(Folder(elsewhere.path().into()))));
    let error = other.put_blob(&run, Owner::Eval, file.path()).await.unwrap_err().to_string();
    assert!(error.contains("names another store"), "{error}");
    lab.is_empty_without(&run).await;
}

async fn a_damaged_object_is_an_error(db: Database) {
    let lab = Lab::new(db);
    let run = lab.db.run(1).await;
    let blob = put(&lab.db.store, &run, Owner::Eval, &noise(1, MB)).await;
    let objects = lab.objects();
    fs::copy(&objects[0], &objects[1]).unwrap();
    let error = lab.db.store.get_blob(&run, Owner::Eval, &blob).await.unwrap_err().to_string();
    assert!(error.contains("is damaged"), "{error}");
}

async fn an_image_is_stored_once_and_a_claim_waits_for_it(db: Database) {
    let lab = Lab::new(db);
    let (db, run) = (&lab.db, lab.db.hidden_run(3, 1).await);
    let image = Image { media_type: "image/jpeg".into(), data: format!("/9j/{}", hex::encode(noise(1, MB))), at: 0 };
    let asked = vec![Message::User { content: "What?".into(), images: vec![image] }];
    let samples = [0, 1, 2].map(|n| Sample { input: Input::Messages(asked.clone()), ..sample(n) });
    let stored = Vec::from_iter((0..).zip(&samples).map(|(n, sample)| {
        let json = serde_json::to_string(sample).unwrap();
        (n, StoredSample { id: sample.id.clone(), group: None, cluster: None, fingerprint: n, json })
    }));
    db.sql("DELETE FROM samples").await;
    db.store.add_samples(&run, &stored).await.unwrap();
    db.store.open_run(&run, None).await.unwrap();
    assert_eq!(db.sql("SELECT sample_bytes FROM runs").await, Some(stored[0].1.json.len() as i64));
    assert!(db.store.samples(&run, 0..3).await.unwrap() == samples);
    assert_eq!(db.store.page_of_samples(&db.row(&run).await, 0..3).await.unwrap(), 0..2);

    let (slow, gate) = lab.gated();
    gate.holds_reads.store(true, Ordering::Relaxed);
    let slow = slow.with_lease(Duration::from_millis(500));
    let is_renewed = async {
        db.age_leases().await;
        while db.sql("SELECT max(lease_until) FROM trials").await == Some(0) {}
    };
    let claim = gate.interleave(slow.claim(&[(&run, 0)]), is_renewed).await.0.unwrap().remove(0);
    assert!(claim.sample == samples[0]);

    let write = Write::new(claim.lease, &scored(1.), None, LogPiece::new(0, &asked).unwrap()).unwrap();
    assert!(db.accepts(&run, db.store.move_long_texts_to_blobs(&run, write).await).await);
    assert!(transcript(db.store.history(&run, 0, 1).await.unwrap()) == asked);
    let inline = "SELECT (SELECT max(length(body)) FROM samples) + CAST(max(length(events)) AS BIGINT) FROM history";
    assert!(db.sql(inline).await < Some(1000) && lab.bytes() < 3 * MB / 2, "{}", lab.bytes());

    // A lost image errors its trials, which would otherwise be claimed for ever.
    db.store.confirm_objects().await.unwrap();
    lab.objects().iter().for_each(|object| fs::remove_file(object).unwrap());
    assert!(db.store.claim(&[(&run, 1)]).await.unwrap().is_empty() && db.row(&run).await.trials.errored == 1);
    lab.is_empty_without(&run).await;
}
