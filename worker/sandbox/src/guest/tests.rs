//! The channel's framing, and what the worker does with a guest that breaks the rules.

use std::io::ErrorKind;
use std::time::Duration;

use async_trait::async_trait;
use evalq_guest::archive::Record;
use evalq_guest::protocol::{CHUNK, Failure, Launch, Output, Reply, Request, Run, Setup};
use evalq_guest::wire::{decode, frame, read_frame};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncWriteExt, DuplexStream};

use super::Guest;
use super::channel::{Channel, Disconnect, GuestProcess, MAX_REPLY, read_reply};
use crate::command::{Command, Program};
use crate::error::SandboxError;

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..200)
}

fn replies() -> impl Strategy<Value = (u64, Reply)> {
    let reply = prop_oneof![
        bytes().prop_map(Reply::Data),
        Just(Reply::Ack),
        any::<u32>().prop_map(Reply::Done),
        any::<String>().prop_map(|why| Reply::Failed(Failure::Broken(why))),
    ];
    (any::<u64>(), reply)
}

fn runs() -> impl Strategy<Value = Run> {
    let launch = prop_oneof![
        any::<(String, bool)>().prop_map(|(text, login)| Launch::Shell(text, login)),
        (any::<String>(), bytes()).prop_map(|(name, content)| Launch::Script(name, content)),
        vec(any::<String>(), 0..4).prop_map(Launch::Words),
    ];
    (launch, vec(any::<(String, String)>(), 0..4), bytes(), any::<(Option<String>, u64, Option<(String, Vec<u8>)>)>())
        .prop_map(|(launch, env, stdin, (user, max_output, attachment))| Run {
            launch,
            env,
            stdin,
            user,
            max_output,
            attachment,
            private_folder: None,
        })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn replies_survive_any_split_of_the_stream(sent in vec(replies(), 0..8), piece in 1..64usize) {
        let (mut ours, mut theirs) = tokio::io::duplex(piece);
        let stream: Vec<u8> = sent.iter().flat_map(frame).collect();
        let write = async move { theirs.write_all(&stream).await.unwrap() };
        let read = async {
            let mut received = Vec::new();
            while let Ok(reply) = read_reply(&mut ours).await {
                received.push(reply);
            }
            received
        };
        let ((), received) = futures::executor::block_on(futures::future::join(write, read));
        prop_assert_eq!(received, sent);
    }

    #[test]
    fn a_request_comes_back_whole_or_not_at_all(id: u64, run in runs(), cut: prop::sample::Index) {
        let message = (id, Request::Run(run));
        let framed = frame(&message);
        prop_assert_eq!(read_frame::<(u64, Request)>(&mut &framed[..], usize::MAX).unwrap(), message);
        let body = &framed[4..];
        prop_assert!(decode::<(u64, Request)>(&body[..cut.index(body.len())]).is_err());
        prop_assert!(decode::<(u64, Request)>(&[body, &[0]].concat()).is_err());
    }

    #[test]
    fn noise_never_decodes_to_more_than_it_was(noise in vec(prop_oneof![0..4u8, Just(0), any::<u8>()], 0..48)) {
        let sizes = [
            decode::<(u64, Reply)>(&noise).map(|value| frame(&value).len()),
            decode::<Request>(&noise).map(|value| frame(&value).len()),
            decode::<Output>(&noise).map(|value| frame(&value).len()),
            decode::<Record>(&noise).map(|value| frame(&value).len()),
        ];
        prop_assert!(sizes.into_iter().flatten().all(|size| size == noise.len() + 4));
    }

    #[test]
    fn an_overlong_frame_is_refused_by_its_header(length in MAX_REPLY as u32 + 1..) {
        let error = futures::executor::block_on(read_reply(&mut &length.to_le_bytes()[..])).unwrap_err();
        prop_assert_eq!(error.kind(), ErrorKind::InvalidData);
    }
}

struct NamesTheDisconnect;

#[async_trait]
impl GuestProcess for NamesTheDisconnect {
    async fn diagnose(&self, disconnect: Disconnect) -> SandboxError {
        SandboxError::infrastructure(format!("{disconnect:?}"))
    }
}

/// Runs a command on a guest that starts properly, then does whatever `misbehave` does.
async fn run_against(misbehave: impl AsyncFnOnce(&mut DuplexStream)) -> SandboxError {
    let (ours, mut theirs) = tokio::io::duplex(4 * CHUNK);
    let (input, output) = tokio::io::split(ours);
    theirs.write_all(&frame(&(0u64, Reply::Done(0)))).await.unwrap();
    let guest = Guest::start(Channel::open(input, output, NamesTheDisconnect), Setup::default(), 1.0).await.unwrap();
    let run = guest.run(Command::new(Program::Shell("true".into())).into(), tokio::time::sleep(Duration::from_secs(1)));
    tokio::join!(run, misbehave(&mut theirs)).0.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn the_worker_keeps_the_deadline() {
    assert_eq!(run_against(async |_| {}).await.to_string(), "TimedOut");
}

#[tokio::test(start_paused = true)]
async fn a_closed_channel_is_explained_by_the_backend() {
    let error = run_against(async |stream| stream.shutdown().await.unwrap()).await;
    assert_eq!(error.to_string(), "Closed");
}

#[tokio::test(start_paused = true)]
async fn garbage_and_floods_are_not_the_agents_doing() {
    for sent in [vec![0xff; 16], frame(&(1u64, Reply::Data(vec![0; CHUNK]))), frame(&(1u64, Reply::Done(0)))] {
        let error = run_against(async |stream| stream.write_all(&sent).await.unwrap()).await;
        assert!(matches!(&error, SandboxError::Infrastructure(why) if why.to_string() != "TimedOut"), "{error:?}");
    }
}
