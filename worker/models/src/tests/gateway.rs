//! What does not depend on the API: limits, waits and the replay.

use async_trait::async_trait;
use bytes::Bytes;
use evalq_backends::counters::{Booked, Booking, RateLimiter};
use futures::StreamExt;
use parking_lot::Mutex;

use super::*;
use crate::outage::MAX_TRIES;
use crate::reader::MAX_BYTES;
use crate::{Cause, Hold};

const SAID: &str =
    r#"{"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 90, "completion_tokens": 10}}"#;

/// Notes each booking, and has it wait for `wait`.
#[derive(Default)]
struct Ledger {
    bookings: Mutex<Vec<(String, f64, f64)>>,
    wait: Duration,
}

#[async_trait]
impl RateLimiter for Ledger {
    async fn book(&self, bucket: &str, amount: f64, per_minute: f64) -> Duration {
        self.bookings.lock().push((bucket.into(), amount, per_minute));
        self.wait
    }

    async fn pace(&self, name: &str, Booking { amount, first_rate, .. }: Booking) -> Booked {
        Booked { wait: self.book(name, amount, first_rate * 60.0).await, rate: first_rate, total: 0.0 }
    }
}

async fn until<T>(look: impl Fn() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => tokio::task::yield_now().await,
        }
    }
}

async fn until_waiting(server: &StandIn) -> String {
    until(|| server.models.waiting(MODEL)).await
}

#[tokio::test]
async fn every_request_is_booked_and_tokens_are_settled_to_what_was_used() {
    let ledger = Arc::new(Ledger::default());
    let server = StandIn::with(json!({"requests_per_minute": 60, "tokens_per_minute": 6000}), ledger.clone()).await;
    server.queue(error(429, "busy", "")).queue(respond(200, SAID)).ask().await.unwrap();
    let total = |name: &str, limit: f64| -> f64 {
        ledger.bookings.lock().iter().filter(|entry| entry.0 == name && entry.2 == limit).map(|entry| entry.1).sum()
    };
    assert_eq!((total("test:requests", 60.0), total("test:tokens", 6000.0)), (2.0, 100.0));
}

#[tokio::test]
async fn a_halt_ends_the_wait_for_a_rate_limit_and_only_one_call_had_booked() {
    let ledger = Arc::new(Ledger { wait: Duration::from_secs(3600), ..Ledger::default() });
    let server = StandIn::with(json!({"requests_per_minute": 1}), ledger.clone()).await;
    let halt = async {
        assert!(until_waiting(&server).await.contains("requests_per_minute = 1"));
        server.trial.halt.cancel();
    };
    let (outcomes, ()) = tokio::join!(biased; futures::future::join_all((0..3).map(|_| server.ask())), async {
        assert_eq!(ledger.bookings.lock().len(), 1);
        halt.await;
    });
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(ModelError::Halted))) && server.requests() == 0);
}

#[tokio::test]
async fn dropping_a_throttled_call_starts_the_clock_again() {
    let server = StandIn::new(Api::OpenAiChat).await;
    server.queue(with_header(respond(429, ""), "retry-after", "500"));
    tokio::select! {
        outcome = server.ask() => panic!("{outcome:?}"),
        _ = until_waiting(&server) => {}
    }
    assert_eq!((server.trial.pauses.lock().clone(), server.models.waiting(MODEL)), ([true, false].repeat(2), None));
    assert_eq!(*server.trial.holds.lock(), [(Hold::Throttled, true), (Hold::Throttled, false)]);
}

#[tokio::test]
async fn a_held_up_call_says_what_it_waits_for() {
    for (status, what) in [(429, "rate limit"), (503, "outage")] {
        let server = StandIn::new(Api::OpenAiChat).await;
        server.queue(with_header(error(status, "busy", &format!("Slow down, {KEY}")), "retry-after", "500"));
        tokio::select! {
            outcome = server.ask() => panic!("{outcome:?}"),
            (sentence, other) = async { (until_waiting(&server).await, server.models.waiting("test/other")) } => {
                assert!([MODEL, what, "Slow down, [redacted]"].iter().all(|part| sentence.contains(part)), "{sentence}");
                assert_eq!(other, None);
            }
        }
    }
}

#[tokio::test]
async fn a_throttled_model_costs_another_no_wait_and_no_booking() {
    let ledger = Arc::new(Ledger { wait: Duration::from_secs(3600), ..Ledger::default() });
    let server = StandIn::with(json!({}), ledger.clone()).await;
    let other = async {
        until(|| (!ledger.bookings.lock().is_empty()).then_some(())).await;
        let (messages, generate) = ([Message::user("Hi")], Default::default());
        let request =
            Request { model: "test/other", messages: &messages, tools: &[], generate: &generate, row: &Value::Null };
        server.queue(respond(200, SAID)).models.generate(request, &server.trial).await
    };
    tokio::select! {
        outcome = server.queue(error(429, "busy", "")).ask() => panic!("{outcome:?}"),
        outcome = other => assert_eq!(outcome.unwrap().content, "Hi"),
    }
    assert!(ledger.bookings.lock().iter().all(|(name, ..)| name.starts_with(MODEL)));
}

#[tokio::test]
async fn a_call_outlasts_its_tries_while_pings_fail_too() {
    let server = StandIn::new(Api::OpenAiChat).await;
    server.pings.lock().failure = Some(500);
    (0..MAX_TRIES + 1).for_each(|_| _ = server.queue(error(500, "api_error", "")));
    assert_eq!(server.queue(respond(200, SAID)).ask().await.unwrap().content, "Hi");
    let holds = server.trial.holds.lock();
    assert!(holds.contains(&(Hold::Outage, true)));
    assert!(holds.chunks(2).all(|pair| pair == [(pair[0].0, true), (pair[0].0, false)]));
}

#[tokio::test]
async fn an_outage_that_lasts_too_long_has_its_own_error() {
    let server = StandIn::with(json!({"max_outage": 1}), Arc::new(Ledger::default())).await;
    server.pings.lock().failure = Some(503);
    (0..20).for_each(|_| _ = server.queue(error(502, "gateway", &format!("Starting, {KEY}"))));
    let error = server.ask().await.unwrap_err();
    assert!(matches!(error, ModelError::Outage(Cause::Outage { .. })));
    assert!([MODEL, "Starting, [redacted]"].iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[tokio::test]
async fn the_clock_starts_at_the_first_byte_and_is_charged_for_a_stall_that_ends() {
    let server = StandIn::with(json!({"read_timeout": 6}), Arc::new(Ledger::default())).await;
    let (send, chunks) = futures::channel::mpsc::unbounded::<Result<String, std::io::Error>>();
    server.queue(respond(200, Body::from_stream(chunks)));
    let serve = async {
        until(|| (server.requests() == 1).then_some(())).await;
        assert_eq!(*server.trial.pauses.lock(), [true]);
        send.unbounded_send(Ok(events([json!({"choices": [{"delta": {"content": "Hi"}}]})]))).unwrap();
        until(|| (*server.trial.pauses.lock() == [true, false]).then_some(())).await;
        until(|| (*server.trial.pauses.lock() == [true, false, true]).then_some(())).await;
        send.unbounded_send(Ok(events(["[DONE]"]))).unwrap();
    };
    assert_eq!(tokio::join!(server.ask(), serve).0.unwrap().content, "Hi");
    assert!(!server.trial.charged.lock().is_zero());
}

#[tokio::test]
async fn a_reply_that_stalls_behind_keep_alives_stops_the_clock_and_is_tried_again() {
    let server = StandIn::with(json!({"read_timeout": 1}), Arc::new(Ledger::default())).await;
    let start = futures::stream::iter([events([json!({"choices": [{"delta": {"content": "Lost"}}]})])]);
    let pings = futures::stream::repeat(": ping\n\n".to_owned()).then(async |ping| {
        tokio::time::sleep(Duration::from_millis(10)).await;
        ping
    });
    server.queue(respond(200, Body::from_stream(start.chain(pings).map(Ok::<_, std::io::Error>))));
    assert_eq!(server.queue(respond(200, SAID)).ask().await.unwrap().content, "Hi");
    // For the first byte, the stall, the back-off, and the second request's first byte.
    assert_eq!(*server.trial.pauses.lock(), [true, false].repeat(4));
    assert!(server.trial.charged.lock().is_zero());
}

#[tokio::test]
async fn headers_are_sent_and_never_echoed() {
    let headers = json!({"X-Team": "team-5f1c0b7e", "Authorization": "Token own-77aa1234", "X-Title": "My project"});
    let server = StandIn::with(json!({"headers": headers}), Arc::new(Ledger::default())).await;
    let echo = "team-5f1c0b7e own-77aa1234 My project";
    let reply = server.queue(respond(200, SAID.replace("Hi", echo))).ask().await.unwrap();
    assert_eq!(reply.content, "[redacted] [redacted] My project");
    let error = server.queue(error(400, "bad", echo)).ask().await.unwrap_err();
    assert!(error.to_string().ends_with(&reply.content), "{error}");
    let sent = &server.seen.lock()[0].headers;
    assert_eq!(Vec::from_iter(sent.get_all("authorization")), ["Token own-77aa1234"]);
    assert_eq!(sent["x-team"], "team-5f1c0b7e");
}

#[tokio::test]
async fn a_server_that_falls_silent_or_hangs_up_is_tried_again() {
    let server = StandIn::with(json!({"read_timeout": 1}), Arc::new(Ledger::default())).await;
    let start = || futures::stream::iter([Ok::<_, std::io::Error>("data: {")]);
    let hang_up = futures::stream::iter([Err(std::io::ErrorKind::BrokenPipe.into())]);
    server.queue(respond(200, Body::from_stream(start().chain(hang_up))));
    server.queue(respond(200, Body::from_stream(start().chain(futures::stream::pending()))));
    assert_eq!(server.queue(respond(200, SAID)).ask().await.unwrap().content, "Hi");
}

#[tokio::test]
async fn an_endless_reply_is_rejected_and_is_not_the_models_turn() {
    let server = StandIn::new(Api::OpenAiChat).await;
    let text = "[".repeat(1 << 20);
    for piece in [events([json!({"choices": [{"delta": {"content": text}}]})]), text] {
        let endless = futures::stream::repeat(Bytes::from(piece)).map(Ok::<_, std::io::Error>);
        let error = server.queue(respond(200, Body::from_stream(endless))).ask().await.unwrap_err();
        assert!(error.kind() == "rejected" && error.to_string().contains(&format!("{} MiB", MAX_BYTES >> 20)));
    }
}

#[tokio::test]
async fn a_long_stream_is_measured_by_what_it_says() {
    let server = StandIn::new(Api::OpenAiChat).await;
    let piece = Bytes::from(events([json!({"id": "x".repeat(1 << 20), "choices": [{"delta": {"content": "a"}}]})]));
    let count = (MAX_BYTES >> 20) + 8;
    let stream = futures::stream::iter(vec![piece; count].into_iter().chain([events(["[DONE]"]).into()]));
    server.queue(respond(200, Body::from_stream(stream.map(Ok::<_, std::io::Error>))));
    assert_eq!(server.ask().await.unwrap().content, "a".repeat(count));
}

#[tokio::test]
async fn a_waiting_call_is_small() {
    let server = StandIn::new(Api::OpenAiChat).await;
    let size = size_of_val(&server.ask());
    assert!(size < 3000, "{size} bytes");
}

#[tokio::test]
async fn the_replay_plays_the_rows_turns_and_no_more() {
    let server = StandIn::new(Api::OpenAiChat).await;
    let play = async |row: Value, messages: &[Message]| {
        let request = Request { model: "replay/demo", messages, tools: &[], generate: &Default::default(), row: &row };
        server.models.generate(request, &server.trial).await
    };
    let row = json!({"replay": [{"say": "Looking", "tool": "bash", "args": {"cmd": "ls"}}, {"tool": "submit"}]});
    let mut messages = vec![Message::user("Example"), Message::Assistant(Reply::default()), Message::user("Go")];
    for expected in [("Looking", "bash", r#"{"cmd":"ls"}"#), ("", "submit", "{}")] {
        let reply = play(row.clone(), &messages).await.unwrap();
        let call = &reply.tool_calls[0];
        assert_eq!((reply.content.as_str(), call.name.as_str(), call.arguments.as_str()), expected);
        messages.push(Message::Assistant(reply));
    }
    for (row, messages, words) in [
        (row, &messages[..], "has 2 and this is turn 3"),
        (json!({}), &[], "no `replay` column"),
        (json!({"replay": [{"sya": "Hi"}]}), &[], "sya"),
        (json!({"replay": [{}]}), &[], "turn 1"),
    ] {
        assert!(
            matches!(play(row, messages).await, Err(ModelError::Rejected(why)) if why.to_string().contains(words)),
            "{words}"
        );
    }
}

#[tokio::test]
async fn a_provider_that_is_unknown_or_has_no_key_is_named() {
    let server = StandIn::new(Api::OpenAiChat).await;
    for (model, words) in [("tset/m", "did you mean `test`"), ("groq/m", "GROQ_API_KEY"), ("m", "provider/model")] {
        let request = Request { model, messages: &[], tools: &[], generate: &Default::default(), row: &Value::Null };
        let outcome = server.models.generate(request, &server.trial).await;
        assert!(matches!(outcome, Err(ModelError::BadKey(why)) if why.to_string().contains(words)), "{model}");
    }
}
