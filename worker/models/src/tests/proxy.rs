//! An agent in each API on a server of each API: what is streamed to it, and what is translated.

use evalq_core::transcript::{Image, ToolKind};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::conformance::{Fixture, after, calls};
use super::*;
use crate::AgentRequest;

const APIS: [Api; 3] = [Api::OpenAiChat, Api::OpenAiResponses, Api::Anthropic];

/// A server that has no other API than its own.
async fn server_for(agent: Api, api: Api) -> StandIn {
    let server = StandIn::new(api).await;
    if (agent, api) == (Api::OpenAiChat, Api::OpenAiResponses) {
        server.queue(respond(404, ""));
    }
    server
}

/// What a client of this API makes of a body.
async fn read(api: Api, body: Option<String>) -> Reply {
    StandIn::new(api).await.queue(respond(200, body.unwrap())).ask().await.unwrap()
}

fn chunks<'a>(deltas: impl IntoIterator<Item = (&'a str, &'a str)>, finish: Option<&str>) -> Response<Body> {
    let deltas = deltas.into_iter().map(|(field, text)| json!({"choices": [{"delta": {field: text}}]}));
    respond(200, events(deltas.chain(finish.map(|reason| json!({"choices": [{"finish_reason": reason}]})))))
}

async fn streamed(server: &StandIn, agent: Api) -> super::stand_in::Served {
    let agent = Fixture::of(agent);
    server.forward(agent.path, agent.agents_request(json!({"stream": true}))).await.unwrap()
}

#[tokio::test]
async fn every_pair_of_apis_carries_a_history_there_and_a_turn_back() {
    let mut history = after(Reply { content: "On it".into(), tool_calls: calls(), ..Reply::default() });
    let image = Image { media_type: "image/png".into(), data: "PIXELS".into(), at: 4 };
    history.push(Message::User { content: "Look here".into(), images: vec![image] });
    let kind = ToolKind::Function { description: "Runs it".into(), schema: json!({"properties": {"cmd": {}}}) };
    let tools = [ToolDefinition { name: "bash".into(), kind }];
    for (agent, api) in APIS.into_iter().flat_map(|agent| APIS.map(|api| (agent, api))) {
        let (own, fixture, writer) = (Fixture::of(agent), Fixture::of(api), StandIn::new(agent).await);
        let settings = json!({"max_tokens": 77, "temperature": 0.25});
        writer.queue(respond(200, own.whole())).generate(&history, &tools, settings).await.unwrap();
        let server = server_for(agent, api).await;
        // The fixture of Responses lacks the delta of its summary.
        let done = r#"data: {"type": "response.output_item.done""#;
        let summary = events([json!({"type": "response.reasoning_summary_text.delta", "delta": "Let me think"})]);
        let turn = fixture.stream().replacen(done, &(summary + done), 1);
        for stream in [true, false] {
            let mut request = writer.last_body();
            request["stream"] = stream.into();
            let served = server.queue(respond(200, turn.clone())).forward(own.path, request).await.unwrap();

            let seen = server.seen.lock().pop().unwrap();
            assert_eq!(AgentRequest::read(&seen.path, &HeaderMap::new(), seen.body.clone()).unwrap().messages, history);
            let sent = seen.body.to_string();
            assert!(
                seen.path == fixture.path && ["Runs it", "tokens\":77", "0.25"].iter().all(|part| sent.contains(part))
            );

            assert_eq!(served.live.contains("Hello,"), stream, "{agent:?} on {api:?}: {}", served.live);
            assert!(!served.live.contains("bash"));
            let got = read(agent, served.body).await;
            assert_eq!((got.content.as_str(), got.reasoning.as_deref()), ("Hello, wörld", Some("Let me think")));
            assert_eq!((&got.tool_calls, got.usage), (&served.reply.tool_calls, served.reply.usage));
            // The history has these ids already.
            assert_eq!(got.tool_calls[0].id == "a", agent == api);
            assert!(served.reply.raw.unwrap().to_string().contains(&format!("\"{}\"", got.tool_calls[0].id)));
        }
    }
}

#[tokio::test]
async fn freeform_namespaced_and_found_tools_become_functions_and_back() {
    let long = "a_name_that_is_too_long_".repeat(3);
    let function = |name: &str| json!({"type": "function", "name": name, "parameters": {}});
    let patch = json!({"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: X"}});
    let request = json!({
        "tools": [function("wait"), patch, {"type": "tool_search", "execution": "client", "parameters": {}}],
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [{"type": "namespace", "name": "team", "tools": [function("wait")]}]},
            {"role": "developer", "content": "One"}, {"role": "developer", "content": "Two"},
            {"role": "user", "content": "Go"}, {"role": "developer", "content": "Now"},
            {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "{} \"raw\""},
            {"type": "function_call", "call_id": "2", "namespace": "team", "name": "wait", "arguments": "{}"},
            {"type": "tool_search_call", "call_id": "3", "execution": "client", "arguments": {"query": "long"}},
            {"type": "tool_search_output", "call_id": "3", "tools": [function(&long)]},
        ],
    });
    let server = StandIn::new(Api::OpenAiChat).await;
    server.queue(says(json!({"message": {"content": "Hi"}}))).forward("/responses", request.clone()).await.unwrap();
    let sent = server.last_body();
    let names =
        Vec::from_iter(sent["tools"].as_array().unwrap().iter().map(|tool| tool["function"]["name"].as_str().unwrap()));
    assert!(
        names[..3] == ["wait", "patch", "tool_search"] && names[3].starts_with("team_wait") && names[4].len() <= 64
    );
    assert!(sent["tools"][1].to_string().contains("start: X"));
    let messages = &sent["messages"];
    assert_eq!((&messages[0]["content"], &messages[1]["content"]), (&json!("One\n\nTwo"), &json!("Go\n\nNow")));
    let earlier = |n: usize| &messages[2]["tool_calls"][n]["function"];
    assert_eq!(
        (&earlier(0)["arguments"], &earlier(1)["name"]),
        (&json!(r#"{"input":"{} \"raw\""}"#), &json!(names[3]))
    );

    let calls = names.iter().map(|name| json!({"function": {"name": name, "arguments": r#"{"input": "text"}"#}}));
    server.queue(says(json!({"message": {"tool_calls": Vec::from_iter(calls)}})));
    let response: Value =
        serde_json::from_str(&server.forward("/responses", request).await.unwrap().body.unwrap()).unwrap();
    let got = response["output"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| json!([item["type"], item["namespace"], item["name"], item["input"]]));
    let expected = json!([
        ["function_call", null, "wait", null],
        ["custom_tool_call", null, "patch", "text"],
        ["tool_search_call", null, null, null],
        ["function_call", "team", "wait", null],
        ["function_call", null, long, null],
    ]);
    assert_eq!(Value::from_iter(got), expected);
}

#[tokio::test]
async fn settings_are_translated_and_a_limit_that_the_server_rejects_is_lowered() {
    let server = StandIn::new(Api::OpenAiChat).await;
    let mut request = Fixture::of(Api::Anthropic).agents_request(json!({
        "max_tokens": 32000, "stop_sequences": ["END"], "thinking": {"type": "adaptive"},
        "tools": [{"name": "pick", "input_schema": {}}], "tool_choice": {"type": "tool", "name": "pick"},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    }));
    server.queue(error(400, "invalid_request_error", "the valid range of max_tokens is [1, 8192]"));
    server.queue(chunks([("content", "Hi")], Some("stop"))).forward("/v1/messages", request.clone()).await.unwrap();
    let mut sent = server.last_body().as_object().unwrap().clone();
    sent.retain(|name, _| !["model", "stream", "stream_options", "messages", "tools"].contains(&name.as_str()));
    let format = json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "object"}}});
    let choice = json!({"type": "function", "function": {"name": "pick"}});
    assert_eq!(
        json!(sent),
        json!({"max_tokens": 8192, "stop": ["END"], "tool_choice": choice, "response_format": format})
    );

    let responses = StandIn::new(Api::OpenAiResponses).await;
    let answer = respond(200, r#"{"status": "completed", "output": [], "usage": {"input_tokens": 3}}"#);
    responses.queue(answer).forward("/v1/messages", request.clone()).await.unwrap();
    assert_eq!(responses.last_body().get("stop"), None);

    request["tools"] = json!([{"type": "bash_20250124", "name": "bash"}]);
    assert!(server.forward("/v1/messages", request).await.unwrap_err().to_string().contains("`bash_20250124`"));
}

#[tokio::test]
async fn after_a_retry_a_stream_goes_on_only_if_it_began_the_same() {
    for agent in APIS {
        let server = StandIn::new(Api::OpenAiChat).await;
        for (second, goes_on) in [("Hello there", true), ("Goodbye", false)] {
            server.queue(chunks([("content", "Hello")], None)).queue(chunks([("content", second)], Some("stop")));
            let served = streamed(&server, agent).await;
            assert!(served.live.contains("Hello") && !served.live.contains(second));
            assert_eq!((served.reply.content.as_str(), served.body.is_some()), (second, goes_on));
            if goes_on {
                assert_eq!(read(agent, served.body).await.content, second);
            }
        }
    }
}

#[tokio::test]
async fn reasoning_in_the_text_is_not_streamed_as_the_answer() {
    let server = StandIn::new(Api::OpenAiChat).await;
    server.queue(chunks(["\n", "<thi", "nk>Paris?", "</think>", "Rome"].map(|text| ("content", text)), Some("stop")));
    let got = read(Api::Anthropic, streamed(&server, Api::Anthropic).await.body).await;
    assert_eq!((got.content.as_str(), got.reasoning.as_deref()), ("Rome", Some("Paris?")));
}

#[tokio::test]
async fn keep_alives_leave_a_reply_as_it_is() {
    for (api, stream) in APIS.into_iter().flat_map(|api| [(api, true), (api, false)]) {
        let fixture = Fixture::of(api);
        let request = fixture.agents_request(json!({"stream": stream}));
        let mut writer = AgentRequest::read(fixture.path, &HeaderMap::new(), request).unwrap().writer();
        let waits = [false, true, true].map(|is_long_silence| writer.keep_alive(MODEL, is_long_silence));
        assert!(waits.iter().all(|wait| !wait.is_empty()));
        let body = waits.concat() + &writer.finish(&serde_json::from_str(fixture.whole()).unwrap()).unwrap();
        let openings = body.matches("event: message_start").count() + body.matches("event: response.created").count();
        assert_eq!(openings, usize::from(stream && api != Api::OpenAiChat));
        assert_eq!(read(api, Some(body)).await.tool_calls, calls());
    }
}

#[test]
fn a_digest_leaves_out_only_what_differs_between_two_runs_of_codex() {
    let digest = |id: &str, seconds: f64, printed: &str| {
        let output = format!("Chunk ID: {id}\nWall time: {seconds} seconds\nOutput:\n{printed}");
        let item = json!({"type": "function_call_output", "id": id, "call_id": "1", "output": output});
        let body = json!({"input": [item], "prompt_cache_key": id, "stream": seconds > 1.0});
        AgentRequest::read("/responses", &HeaderMap::new(), body).unwrap().digest().to_owned()
    };
    assert_eq!(digest("2f459d", 0.2, "a"), digest("848350", 1.5, "a"));
    assert_ne!(digest("2f459d", 0.2, "a"), digest("2f459d", 0.2, "b"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..ProptestConfig::default() })]

    #[test]
    fn however_a_reply_is_split_the_agent_gets_it_whole_and_never_the_key(
        agent in 0..APIS.len(), thought in "[a-zé ]{0,9}", said in "[A-Z][a-z😀 \n\"]{0,12}", has_key: bool, size in 1..9_usize,
    ) {
        let split = |text: &str| Vec::from_iter(Vec::from_iter(text.chars()).chunks(size).map(String::from_iter));
        let (thoughts, words) = (split(&thought), split(&format!("{said}{}.", if has_key { KEY } else { "" })));
        let deltas = thoughts.iter().map(|text| ("reasoning", &**text)).chain(words.iter().map(|text| ("content", &**text)));
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let (server, agent) = (StandIn::new(Api::OpenAiChat).await, APIS[agent]);
            let served = streamed(server.queue(chunks(deltas, Some("stop"))), agent).await;
            assert_eq!(served.reply.content, format!("{said}{}.", if has_key { "[redacted]" } else { "" }));
            let data = served.live.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
            let api = crate::providers::of(agent).unwrap();
            let live = String::from_iter(data.filter_map(|event| Some(api.fragment(&event)?.text(&event).to_owned())));
            // The signature of translated thinking.
            let live = live.replace("evalq", "");
            assert!(!live.contains(&KEY[..4]) && (has_key || live == format!("{thought}{said}.")), "{live}");
            if served.body.is_some() || !has_key {
                let got = read(agent, served.body).await;
                assert_eq!((got.content, got.reasoning), (served.reply.content, served.reply.reasoning));
            }
        });
    }
}
