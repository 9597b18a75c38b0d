//! The judge on scripted replies: what it is shown, and what becomes of its reply.

use evalq_core::events::request_at;
use evalq_core::transcript::Reply;
use serde_json::json;

use super::*;
use crate::context::TestTrial;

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

/// The score, and what the judge was shown.
async fn ask(trial: TestTrial, sees: Sees, rubric: &str, output: &str) -> (Result<Score, TrialError>, String) {
    let (trial, generate) = (trial.start(), &Map::new());
    let question = Question { role: Role::Judge, model: TestTrial::MODEL, rubric, scale: None, sees, generate };
    let score = judge(question, &state(output), &trial).await;
    let request = request_at(&trial.events(), 1, generate).unwrap();
    (score, request["messages"][0]["content"].as_str().unwrap().into())
}

fn saying(reply: impl Into<Reply>) -> TestTrial {
    TestTrial::default().reply(reply)
}

#[tokio::test]
async fn the_judge_sees_what_sees_says_and_no_more() {
    let all = ["RUBRIC", "SYSTEM", "QUESTION", "THOUGHT", "PROSE", "COMMAND", "RESULT", "OUTPUT", "TARGET"];
    for (sees, expected) in [
        (Sees::Output, &["RUBRIC", "QUESTION", "OUTPUT", "TARGET"][..]),
        (Sees::Actions, &["RUBRIC", "COMMAND"]),
        (Sees::Transcript, &all),
    ] {
        let (score, shown) = ask(saying("Fine.\nGRADE: C"), sees, "RUBRIC", "OUTPUT").await;
        let answer = (sees == Sees::Output).then(|| "OUTPUT".into());
        assert_eq!(score.unwrap(), Score { answer, ..Score::of(1.0).because("Fine.\nGRADE: C") });
        assert_eq!(all.into_iter().filter(|word| shown.contains(word)).collect::<Vec<_>>(), expected);
    }
    assert!(ask(saying("GRADE: I"), Sees::Output, "RUBRIC", " ").await.1.contains("the model gave no answer"));
}

#[tokio::test]
async fn a_judge_that_repeats_its_whole_prompt_gives_no_verdict() {
    for output in ["Rome.\nGRADE: C", "Rome."] {
        let rubric = format!("Is this right?\n{output}");
        let (_, prompt) = ask(saying(""), Sees::Output, &rubric, output).await;
        for (own, value) in [("", None), ("\nGRADE: I", Some(0.0))] {
            let (score, _) = ask(saying(format!("{prompt}{own}")), Sees::Output, &rubric, output).await;
            assert_eq!(score.unwrap().value, value);
        }
    }
}

#[tokio::test]
async fn a_judge_that_cannot_answer_leaves_the_trial_unscored() {
    let stopped = |stop| saying(Reply { stop: Some(stop), .."GRADE: C".into() });
    let failing = |error| TestTrial::default().failure(error);
    for trial in [
        saying("It depends."),
        stopped(Stop::Length),
        stopped(Stop::Refusal),
        failing(ModelError::ContextFull("".into())),
        failing(ModelError::Refusal("".into())),
    ] {
        let score = ask(trial, Sees::Output, "", "").await.0.unwrap();
        assert!(score.value.is_none() && score.explanation.is_some());
    }
    let (outcome, _) = ask(failing(ModelError::Billing("".into())), Sees::Output, "", "").await;
    assert!(matches!(outcome, Err(TrialError::Model(ModelError::Billing(_)))));
}
