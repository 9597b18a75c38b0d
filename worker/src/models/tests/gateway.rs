//! What does not depend on the API: limits, waits and the replay.

use futures::StreamExt;

use super::*;
use crate::models::http::MAX_RESPONSE_BYTES;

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
}

async fn until_waiting(trial: &Trial) {
    while trial.excuses.lock().last() != Some(&true) {
        tokio::task::yield_now().await;
    }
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
        until_waiting(&server.trial).await;
        server.trial.halt.cancel();
    };
    let (outcomes, ()) = tokio::join!(biased; futures::future::join_all((0..3).map(|_| server.ask())), async {
        assert_eq!(ledger.bookings.lock().len(), 1);
        halt.await;
    });
    assert_eq!((outcomes, server.requests()), (vec![Err(ModelError::Halted); 3], 0));
}

#[tokio::test]
async fn dropping_a_throttled_call_starts_the_clock_again() {
    let server = StandIn::new(Api::OpenAiChat).await;
    server.queue(with_header(respond(429, ""), "retry-after", "500"));
    tokio::select! {
        outcome = server.ask() => panic!("{outcome:?}"),
        () = until_waiting(&server.trial) => {}
    }
    assert_eq!(*server.trial.excuses.lock(), [true, false]);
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
async fn an_endless_reply_is_rejected() {
    let server = StandIn::new(Api::OpenAiChat).await;
    let endless = futures::stream::repeat(Bytes::from(vec![b'['; 1 << 20])).map(Ok::<_, std::io::Error>);
    let fault = server.queue(respond(200, Body::from_stream(endless))).ask().await.unwrap_err();
    assert!(matches!(fault, ModelError::Rejected(why) if why.contains(&format!("{} MiB", MAX_RESPONSE_BYTES >> 20))));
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
        assert!(matches!(play(row, messages).await, Err(ModelError::Rejected(why)) if why.contains(words)), "{words}");
    }
}

#[tokio::test]
async fn a_provider_that_is_unknown_or_has_no_key_is_named() {
    let server = StandIn::new(Api::OpenAiChat).await;
    for (model, words) in [("tset/m", "did you mean `test`"), ("groq/m", "GROQ_API_KEY"), ("m", "provider/model")] {
        let request = Request { model, messages: &[], tools: &[], generate: &Default::default(), row: &Value::Null };
        let outcome = server.models.generate(request, &server.trial).await;
        assert!(matches!(outcome, Err(ModelError::BadKey(why)) if why.contains(words)), "{model}");
    }
}
