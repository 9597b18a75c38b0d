use evalq_core::sample::Sample;
use serde_json::json;

use crate::options::Options;
use crate::submission::tests::{Folder, PNG, brief, samples_of};

const CHOICE: &str = "scorers: {ok: {type: choice}}";

fn ids(samples: &[Sample]) -> Vec<u32> {
    samples.iter().map(|sample| sample.id.parse().unwrap()).collect()
}

#[test]
fn globs_filters_and_samples_keep_ids_and_order() {
    let folder = Folder::new();
    let rows = |from: u32| (from..from + 50).map(|n| format!("{}\n", json!({"input": "q", "target": n, "N": n})));
    folder.write("data/b.jsonl", rows(51).collect::<String>()).write("data/a.jsonl", rows(1).collect::<String>());
    let with = |keys: &str| ids(&folder.samples(&format!("dataset: {{path: data/*.jsonl, {keys}}}")));
    assert_eq!(with(""), (1..=100).collect::<Vec<_>>());
    assert_eq!(folder.samples("dataset: {path: [data/*.jsonl, data/../data/a.jsonl]}").len(), 100);
    assert_eq!(with("filter: row.n % 40 == 0"), [40, 80]);
    assert_eq!(with("filter: row.n > 98, sample: 5"), [99, 100]);
    let drawn = with("sample: 5, seed: 1");
    assert!(drawn.len() == 5 && drawn.is_sorted() && drawn == with("sample: 5, seed: 1") && drawn != with("sample: 5"));
    assert!(drawn.iter().all(|id| with("sample: 20, seed: 1").contains(id)));
    folder.refuses("dataset: {path: data/*.jsonl, filter: row.m > 1}", "dataset.filter: `row.m` is undefined");
    folder.refuses("dataset: {path: data/*.jsonl, sampel: 1}", "did you mean `sample`?");
    assert_eq!(folder.samples("dataset: 'data/{{ params.part }}.jsonl'\nparams: {part: b}").len(), 50);
}

#[test]
fn inspects_rows_work_as_they_are() {
    let folder = Folder::new();
    let parts = json!([{"type": "text", "text": "é"}, {"type": "image", "image": "dot.png"}, {"text": "{{ 7 * 7 }}"}]);
    let input = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "function": "f", "arguments": {"a": 1}}]},
        {"role": "tool", "content": "2", "tool_call_id": "c", "function": "f"},
        {"role": "user", "content": parts},
    ]);
    let row = json!({"id": 5, "input": input, "target": ["a", 2], "files": {"a": "b"}, "setup": "ls", "sandbox": null});
    let submission = folder.write("dot.png", PNG).write("rows.jsonl", row.to_string()).submit("dataset: rows.jsonl");
    let samples = samples_of(&submission);
    assert_eq!(brief(&samples), ["5|Be brief.//2/é\n{{ 7 * 7 }}|a+2"]);
    let input = json!(samples[0].input);
    assert_eq!(input[1]["tool_calls"], json!([{"id": "c", "name": "f", "arguments": r#"{"a":1}"#}]));
    assert_eq!(input[3]["images"], json!([{"media_type": "image/png", "data": "iVBORw0KGgo=", "at": 2}]));
    assert!(matches!(&submission.notes[..], [files, setup] if files.contains("`files`") && setup.contains("`setup`")));
    folder.refuses("dataset: rows.jsonl\ntools: {bash: {builtin: bash}}", "sandbox: rows have `files`");
    folder.write("dot.png", "text").refuses("dataset: rows.jsonl", "rows.jsonl:1: the image `dot.png` is not PNG");
}

#[test]
fn a_target_names_its_option_in_any_one_way() {
    let folder = Folder::new();
    let eval = |target: &str, choices: &str, keys: &str| {
        format!("dataset: [{{input: Capital?, target: {target}, choices: {choices}}}]\n{CHOICE}\n{keys}")
    };
    let cities = "[Rome, Paris, Oslo]";
    for (target, choices, keys) in [
        ("B", cities, ""),
        ("1", cities, "choices: {target: index}"),
        ("(b)", "'Rome, Paris, Oslo'", ""),
        ("1", r#"'["Rome", "Paris", "Oslo", ""]'"#, "choices: {target: index}"),
        ("paris", "{A: Rome, B: Paris, C: Oslo}", "choices: row.choices"),
        ("2", cities, "choices: {target: number}"),
        ("B", "Oslo", "choices: [Rome, Paris, '{{ row.choices }}']"),
    ] {
        let [shown] = &brief(&folder.samples(&eval(target, choices, keys)))[..] else { panic!() };
        assert!(shown.starts_with("1|Capital?\n\nA) Rome\nB) Paris\nC) Oslo\n\n") && shown.ends_with("|B"), "{shown}");
        assert!(shown.contains("`ANSWER: X`"));
    }
    for (target, choices, words) in [
        ("1", "[1, 2, 3]", "one option as text and another as index"),
        ("A", "[B, A, O]", "one option as letter and another as text"),
        ("B", "'1,000, 2,000'", "not every separator"),
        ("0", "[B. subtilis, A. thaliana, C. elegans]", "labels are out of order"),
        ("D", cities, "names none of the 3 choices"),
        ("3", cities, "names none of the 3 choices"),
        ("Rome", "[Rome, Rome]", "the text of 2 options"),
        ("A", "[Rome, '', Oslo]", "choice 2 is empty"),
        ("A", "'[Rome, Oslo]'", "needs quotes"),
    ] {
        folder.refuses(&eval(target, choices, ""), words);
    }
    let target = |eval: String| folder.samples(&eval).remove(0).target.all().join("+");
    assert_eq!(target(eval("1", "[1, 2, 3]", "choices: {target: text}")), "A");
    assert_eq!(target(eval("[1, 0]", cities, "")), "A+B");
    assert_eq!(target(eval("'C, A'", cities, "")), "A+C");
    assert_eq!(target(eval("BC", cities, "")), "B+C");
    let own_layout = folder.samples(&eval("B", cities, "input: '{{ row.choices | join(\"/\") }}'"));
    assert_eq!(brief(&own_layout), ["1|Rome/Paris/Oslo|B"]);
}

#[test]
fn a_target_is_read_from_the_row_only_in_braces() {
    let folder = Folder::new();
    folder.write("rows.csv", "input,a\nq,\"[\"\"x\"\", \"\"y\"\"]\"\n");
    for bare in ["row.a", "row.a | trim", "row.a.b"] {
        folder.refuses(&format!("dataset: rows.csv\ntarget: {bare}"), "the same text for every row");
    }
    assert_eq!(brief(&folder.samples("dataset: rows.csv\ntarget: '{{ row.a | fromjson }}'")), ["1|q|x+y"]);
}

#[test]
fn indexes_without_a_zero_are_not_guessed_at() {
    let (folder, eval) = (Folder::new(), format!("dataset: rows.csv\n{CHOICE}"));
    let with_rows = |rows: String| folder.write("rows.csv", format!("input,target,choices\n{rows}"));
    with_rows("q,1,x y z\n".into()).refuses(&eval, "they may count from 0 or from 1");
    let first = Options { limit: Some(1), ..Options::default() };
    assert!(folder.sweep(&eval, &first).is_err());
    assert!(with_rows("q,1,x y z\nbroken\nq,0,x y z\n".into()).sweep(&eval, &first).is_ok(), "a later row shows it");
    assert!(with_rows("q,1,x y z\nq,0,x y z\n".repeat(9)).submit(&eval).notes.is_empty());
}

#[test]
fn shuffling_moves_the_target_with_its_option() {
    let folder = Folder::new();
    folder.write("rows.csv", format!("input,target,choices\n{}", "q,A,right;w;x;y\n".repeat(40)));
    let letters = |shuffle: &str| {
        let letter = |sample: &Sample| {
            let letter = sample.target.all()[0].clone();
            assert!(sample.input.messages()[0].content().contains(&format!("{letter}) right\n")));
            letter
        };
        folder
            .samples(&format!("dataset: rows.csv\nshuffle: {shuffle}\n{CHOICE}"))
            .iter()
            .map(letter)
            .collect::<String>()
    };
    assert_eq!(letters("false"), "A".repeat(40));
    assert!("ABCD".chars().all(|letter| letters("true").contains(letter)));
    assert!(letters("1") == letters("1") && letters("1") != letters("2"));
}

#[test]
fn no_sample_is_shown_its_own_answer() {
    let folder = Folder::new();
    folder
        .write("rows.csv", "input,target\na,1\nb,2\n A ,1\nc,3\nd,4\n")
        .write("train.csv", "input,target\nB,2\nz,9\n");
    let with = |fewshot: &str| brief(&folder.samples(&format!("dataset: rows.csv\nfewshot: {fewshot}")));
    assert_eq!(with("2"), ["1|b/2/c/3/a|1", "2|a/1/c/3/b|2", "3|b/2/c/3/ A |1", "4|a/1/b/2/c|3", "5|a/1/b/2/d|4"]);
    assert_eq!(with("train.csv")[..2], ["1|B/2/z/9/a|1", "2|z/9/b|2"]);
    assert_eq!(with("{dataset: train.csv, count: 1, answer: 'So {{ target }}.'}")[0], "1|B/So 2./a|1");
    folder.refuses("dataset: rows.csv\nfewshot: 9", "9 examples are asked for, and there are 4");
    folder.refuses("dataset: rows.csv\nfewshot: [{input: x}]", "fewshot[0]: an example needs a target");

    let rows = "dataset: [{input: q, choices: [x, y], target: y}, {input: q, choices: [v, w], target: v}]";
    let messages = folder.samples(&format!("{rows}\nfewshot: 1\n{CHOICE}"))[1].input.messages();
    assert!(messages[0].content().contains("B) y") && messages[1].content() == "ANSWER: B");

    let rows = "dataset: [{id: p, q: a, target: x}, {id: r, q: b, target: y}]\nepochs: 2";
    for (input, fewshot) in [("sample_id", "1"), ("epoch", "1"), ("epoch", "[{q: a, target: x}, {q: b, target: y}]")] {
        let eval = format!("{rows}\ninput: '{{{{ {input} }}}} {{{{ row.q }}}}'\nfewshot: {fewshot}");
        let sample = folder.samples(&eval).remove(0);
        assert_eq!([1, 2].map(|epoch| sample.input_in(epoch).messages()[1].content().to_owned()), ["y", "y"], "{eval}");
    }
}

#[test]
fn a_cell_is_never_taken_for_a_number_or_a_boolean() {
    let folder = Folder::new();
    folder.write("rows.csv", "input,target,Level,hard\na,b,2,TRUE\nc,d,10,FALSE\n");
    let with = |filter: &str| format!("dataset: {{path: rows.csv, filter: \"{filter}\"}}");
    for filter in ["row.level >= 3", "3 < row.level", "row['level'] != 2", "row.level in [2]"] {
        folder.refuses(&with(filter), "write `row.level | float`");
    }
    for filter in ["row.hard", "row.input and not row['hard']", "row.hard == true"] {
        folder.refuses(&with(filter), "write `row.hard | lower");
    }
    folder.refuses("dataset: rows.csv\nsystem: '{% if row.level > 3 %}Think.{% endif %}'", "`row.level | float`");
    for filter in ["row.level | float >= 3", "3 < row.level | int", "row.level == '10'", "row.hard == 'FALSE'"] {
        assert_eq!(ids(&folder.samples(&with(filter))), [2], "{filter}");
    }
}

#[test]
fn a_column_that_lacks_its_braces_is_not_sent_as_text() {
    let folder = Folder::new();
    folder.write("rows.csv", "input,target,Answer,A\na,b,c,d\n");
    for field in ["target: answer", "target: row.answer", "input: 'Check {answer}.'"] {
        folder.refuses(&format!("dataset: rows.csv\n{field}"), "write \"{{ row.Answer }}\"");
    }
    assert_eq!(brief(&folder.samples("dataset: rows.csv\ninput: Answer me {now}\ntarget: A")), ["1|Answer me {now}|A"]);
}

#[test]
fn the_word_choices_in_a_prompt_does_not_hide_the_options() {
    let rows = "dataset: [{q: Capital?, target: B, choices: [Rome, Paris]}]";
    let samples = Folder::new().samples(&format!("{rows}\ninput: 'Of these choices: {{{{ row.q }}}}'\n{CHOICE}"));
    assert_eq!(samples[0].choices, ["Rome", "Paris"]);
}
