//! The judge against a stand-in: what it is shown, and what becomes of its reply.

use evalq_shared::providers::Api;
use serde_json::json;

use super::*;
use crate::models::testing::{MODEL, StandIn, error, respond};

fn state(output: &str) -> TaskState {
    let sample = json!({"id": "1", "input": "QUESTION", "target": "TARGET", "row": {}});
    let call = json!({"id": "a", "name": "bash", "arguments": "COMMAND"});
    let messages = json!([
        {"role": "system", "content": "SYSTEM"},
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "PROSE", "reasoning": "THOUGHT", "tool_calls": [call]},
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": output},
    ]);
    let state = TaskState::new(serde_json::from_value(sample).unwrap(), 1, Map::new());
    TaskState { messages: serde_json::from_value(messages).unwrap(), output: output.into(), ..state }
}

fn says(content: &str, finish_reason: &str) -> axum::response::Response {
    respond(200, json!({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}).to_string())
}

async fn ask(server: &StandIn, sees: Sees, rubric: &str, output: &str) -> Result<Score, ModelError> {
    let question = Question { model: MODEL, rubric, scale: None, sees, generate: &Map::new() };
    judge(question, &state(output), &server.models, &server.trial).await
}

#[tokio::test]
async fn the_judge_sees_what_sees_says_and_no_more() {
    let server = StandIn::new(Api::OpenAiChat).await;
    let all = ["RUBRIC", "SYSTEM", "QUESTION", "THOUGHT", "PROSE", "COMMAND", "RESULT", "OUTPUT", "TARGET"];
    for (sees, expected) in [
        (Sees::Output, &["RUBRIC", "QUESTION", "OUTPUT", "TARGET"][..]),
        (Sees::Actions, &["RUBRIC", "COMMAND"]),
        (Sees::Transcript, &all),
    ] {
        let score = ask(server.queue(says("Fine.\nGRADE: C", "stop")), sees, "RUBRIC", "OUTPUT").await.unwrap();
        let answer = (sees == Sees::Output).then(|| "OUTPUT".into());
        assert_eq!(score, Score { answer, ..Score::of(1.0).because("Fine.\nGRADE: C") });
        let shown = server.last_body().to_string();
        assert_eq!(all.into_iter().filter(|word| shown.contains(word)).collect::<Vec<_>>(), expected);
    }
    ask(server.queue(says("GRADE: I", "stop")), Sees::Output, "RUBRIC", " ").await.unwrap();
    assert!(server.last_body().to_string().contains("the model gave no answer"));
}

#[tokio::test]
async fn a_judge_that_repeats_its_whole_prompt_gives_no_verdict() {
    let server = StandIn::new(Api::OpenAiChat).await;
    for output in ["Rome.\nGRADE: C", "Rome."] {
        let rubric = format!("Is this right?\n{output}");
        ask(server.queue(says("", "stop")), Sees::Output, &rubric, output).await.unwrap();
        let prompt = server.last_body()["messages"][0]["content"].as_str().unwrap().to_owned();
        for (own, value) in [("", None), ("\nGRADE: I", Some(0.0))] {
            server.queue(says(&format!("{prompt}{own}"), "stop"));
            assert_eq!(ask(&server, Sees::Output, &rubric, output).await.unwrap().value, value);
        }
    }
}

#[tokio::test]
async fn a_judge_that_cannot_answer_leaves_the_trial_unscored() {
    let server = StandIn::new(Api::OpenAiChat).await;
    for response in [
        says("It depends.", "stop"),
        says("GRADE: C", "length"),
        says("GRADE: C", "content_filter"),
        error(400, "context_length_exceeded", ""),
        error(400, "content_filter", ""),
    ] {
        let score = ask(server.queue(response), Sees::Output, "", "").await.unwrap();
        assert!(score.value.is_none() && score.explanation.is_some());
    }
    let outcome = ask(server.queue(error(402, "billing_error", "")), Sees::Output, "", "").await;
    assert!(matches!(outcome, Err(ModelError::Billing(_))));
}
