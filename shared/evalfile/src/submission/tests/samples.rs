use serde_json::json;

use super::{EXACT, Folder, brief, samples_of};
use crate::dataset::IdGlobs;
use crate::options::Options;
use crate::submission::Submission;

#[test]
fn a_bad_sample_is_named_by_its_line() {
    let folder = Folder::new();
    for (second, scorer, words) in [
        (r#"{"id": "1", "input": "b", "target": "2"}"#, "exact", "duplicate id `1`: the row at rows.jsonl:1"),
        (r#"{"id": " ", "input": "b", "target": "2"}"#, "exact", "the id is empty"),
        (r#"{"id": "a\u0000", "input": "b", "target": "2"}"#, "exact", "the id `a\\0` must be one line"),
        (r#"{"input": " ", "target": "2"}"#, "exact", "the input is empty"),
        (r#"{"input": [{"role": "system", "content": "s"}], "target": "2"}"#, "exact", "the input is empty"),
        (r#"{"input": "b"}"#, "includes", "the target is empty"),
        (r#"{"input": "b", "target": ["x", ""]}"#, "includes", "the target is empty"),
        (r#"{"input": "b", "target": "many"}"#, "numeric", "the target `many` is not a number"),
    ] {
        folder.write("rows.jsonl", format!("{{\"id\": 1, \"input\": \"a\", \"target\": 1}}\n{second}\n"));
        let eval = format!("dataset: rows.jsonl\nscorers: {{ok: {{type: {scorer}}}}}");
        folder.refuses(&eval, &format!("rows.jsonl:2: {words}"));
    }
    folder.refuses("dataset:\n- {input: a, target: b}\n- {input: c}", "eval.yaml:3:3: dataset[1]: the target is empty");
    folder.refuses("dataset: [{input: a, target: Paris}]\nscorers: {ok: {type: choice}}", "not a choice's letter");
    assert_eq!(folder.samples("dataset: [{input: a}]\nscorers: {ok: {type: command, run: 'true'}}").len(), 1);
}

#[test]
fn an_empty_dataset_is_refused() {
    let folder = Folder::new();
    folder.write("none.jsonl", "\n").write("none.csv", "input,target\n").write("none.json", "[]");
    for dataset in ["[]", "none.jsonl", "none.csv", "none.json", "{rows: [{input: a}], filter: 'false'}"] {
        folder.refuses(&format!("dataset: {dataset}"), "the dataset is empty");
    }
    folder.refuses("", "dataset: this is missing");
    folder.refuses("dataset: ghost.csv", "eval.yaml:1:1: dataset: `ghost.csv`: no such file");
}

#[test]
fn many_errors_end_in_a_count() {
    let folder = Folder::new();
    folder.write("rows.csv", format!("input,target\n{}", "a,\n".repeat(50)));
    assert_eq!(folder.refuses("dataset: rows.csv", "and 30 more faults").lines().count(), 21);
    let diagnostics =
        folder.refuses("dataset: rows.csv\ninput: '{{ row.inptu }}'", "(for the row at rows.csv:2 and 49 more)");
    assert!(
        diagnostics.starts_with("eval.yaml:2:1: input: `row.inptu` is undefined") && diagnostics.lines().count() == 1
    );
}

#[test]
fn later_templates_are_rendered_for_every_row() {
    let folder = Folder::new();
    let rows = "dataset: [{input: a, target: b, topic: owls, hard: true}, {input: c, target: d, hard: false}]";
    let tool = |fields: &str| format!("tools: {{hint: {{run: 'true', {fields}}}}}");
    let scorer = |stdin: &str| format!("scorers: {{ok: {{type: command, run: cat, stdin: '{stdin}'}}}}");
    for (part, words) in [
        ("system: '{{ row.topic }}'".to_owned(), "system: `row.topic` is undefined"),
        ("sandbox: {env: {T: '{{ row.topic }}'}}".into(), "(for the row at dataset[1])"),
        ("group_by: row.topic".into(), "group_by: `row.topic` is undefined"),
        (tool("schema: {type: object}, description: '{{ row.topic }}'"), "tools.hint.description"),
        (tool("schema: {type: object, properties: {n: {type: '{{ row.input }}'}}}"), "tools.hint.schema"),
        (scorer("{{ output }} {{ row.topic }}"), "`row.topic` is undefined"),
        (scorer("{{ output.rsplit() }}"), "no method named rsplit"),
        (scorer("{{ output }} {{ outptu }}"), "`outptu` is undefined"),
        (scorer("{{ output.completion }}"), "`output.completion` is undefined"),
        (scorer("{{ messages[-1].text }}"), ".text` is undefined"),
        (scorer("{{ output | trimm }}"), "trimm"),
    ] {
        folder.refuses(&format!("{rows}\n{part}"), words);
    }
    for part in [
        tool("schema: {type: object}, description: '{{ row.topic }}', when: row.hard"),
        scorer("{{ messages[7].content }}"),
        scorer("{{ messages[-1].tool_calls[0].name }}"),
        scorer("{% set word = output.split()[1] %}{{ word }}"),
        scorer("{{ (output | split(\"X\"))[1] }}"),
    ] {
        assert_eq!(folder.samples(&format!("{rows}\n{part}")).len(), 2);
    }
}

#[test]
fn groups_and_clusters_are_stored_beside_the_sample() {
    let rows = "dataset: [{input: a, target: b, Topic: owls, page: 7}, {input: a, target: b, Topic: '', page: 7}]";
    let submission = Folder::new().submit(&format!("{rows}\ngroup_by: row.topic\ncluster_by: '{{{{ row.page }}}}'"));
    let stored: Vec<_> = submission.samples().map(Result::unwrap).collect();
    let labels: Vec<_> = stored.iter().map(|s| (s.group.as_deref().unwrap(), s.cluster.as_deref().unwrap())).collect();
    assert_eq!(labels, [("owls", "7"), ("(none)", "7")]);
    assert_eq!(stored[0].fingerprint, stored[1].fingerprint);
    let other = Folder::new().submit("dataset: [{input: a, target: c}]").samples().next().unwrap().unwrap();
    assert_ne!(other.fingerprint, stored[0].fingerprint);
}

#[test]
fn a_sweep_makes_one_submission_for_each_combination() {
    let folder = Folder::new();
    let eval = "dataset: [{input: a, target: b}]\ninput: '{{ params.tone }} {{ row.input }}'\n\
                params: {tone: [calm, loud], heat: 0.5, strict: true}\ngenerate: {temperature: '{{ params.heat }}'}";
    let describe = |run: &Submission| {
        let (eval, sample) = (&run.eval, brief(&samples_of(run)).remove(0));
        format!("{} {sample} {} {}", eval.model.as_ref().unwrap(), eval.generate["temperature"], eval.params["strict"])
    };
    let set =
        |pairs: &[(&str, &str)]| pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    let models = Options { models: vec!["a/x".into(), "b/y".into()], ..Options::default() };
    let runs: Vec<_> = folder.sweep(eval, &models).unwrap().iter().map(describe).collect();
    let expected = ["a/x 1|calm", "b/y 1|calm", "a/x 1|loud", "b/y 1|loud"];
    assert_eq!(runs, expected.map(|start| format!("{start} a|b 0.5 true")));

    let given = set(&[("tone", "007"), ("heat", "0"), ("heat", "1"), ("strict", "False")]);
    let runs: Vec<_> =
        folder.sweep(eval, &Options { set: given, ..Options::default() }).unwrap().iter().map(describe).collect();
    assert_eq!(runs, ["mock/one 1|007 a|b 0 false", "mock/one 1|007 a|b 1 false"]);

    for (pair, words) in [(("tonr", "x"), "did you mean `tone`?"), (("heat", "warm"), "where the eval has a number")] {
        let diagnostics = folder.sweep(eval, &Options { set: set(&[pair]), ..Options::default() }).unwrap_err();
        assert!(diagnostics.contains(words), "{diagnostics}");
    }
    let bad_model = Options { models: vec!["a/x".into(), "plain".into()], ..Options::default() };
    assert!(folder.sweep(eval, &bad_model).unwrap_err().contains("`plain`"));
}

#[test]
fn a_limit_stops_reading_and_drops_unused_overrides() {
    let folder = Folder::new();
    folder.write("rows.csv", "input,target\na,b\nc,d\nbroken\n");
    let eval = "dataset: rows.csv\noverrides: {'2': {limits: {turns: 1}}, '9': {limits: {turns: 2}}}";
    let submission = folder.sweep(eval, &Options { limit: Some(2), ..Options::default() }).unwrap().remove(0);
    assert_eq!(
        (submission.sample_count, json!(submission.eval.overrides.keys().collect::<Vec<_>>())),
        (2, json!(["2"]))
    );
    folder.write("rows.csv", "input,target\na,b\nc,d\n").refuses(eval, "no sample has the id `9`");
}

#[test]
fn params_reach_every_depth_of_generate_and_need_no_default() {
    let eval = "dataset: [{input: a, target: b}]\ngenerate: {reasoning: {effort: '{{ params.effort }}'}}";
    let options = Options { set: vec![("effort".into(), "low".into())], ..Options::default() };
    let runs = Folder::new().sweep(eval, &options).unwrap();
    assert_eq!(runs[0].eval.generate["reasoning"], json!({"effort": "low"}));
    Folder::new().refuses(&eval.replace("params.", "row."), "generate.reasoning: only `{{ params.NAME }}`");
}

#[test]
fn likely_mistakes_get_a_note() {
    let notes =
        |part: &str| Folder::new().submit(&format!("dataset: [{{input: a, target: b}}]\n{part}")).notes.concat();
    for (part, key) in [
        ("scorers: {ok: {type: command, run: 'test {{ output }} = b'}}", "scorers.ok.run"),
        ("tools: {t: {schema: {type: object, properties: {city: {}}}, run: 'echo {{ city }}'}}", "tools.t.run"),
        ("overrides: {'1': {sandbox: {setup: 'git checkout {{ row.commit }}'}}}", "overrides.1.sandbox.setup"),
    ] {
        let diagnostics =
            Folder::new().refuses(&format!("dataset: [{{input: a, target: b}}]\n{part}"), "never a template");
        assert!(diagnostics.replace("[1]", ".1").contains(key), "{diagnostics}");
    }
    assert!(notes("tools: {t: {schema: {}, run: 'echo {{ city }}'}}").contains("`$EVALQ_ARG_name`"));
    assert!(notes("params: {tone: [calm, loud]}").contains("no template reads `{{ params.tone }}`"));
    Folder::new().refuses("dataset: [{input: a, target: b}]\nparams: {temperature: [0, 1]}", "never reaches the model");
    assert_eq!(notes("params: {a: [0, 1], b: 1}\nsystem: '{{ params.a }}'\nsandbox: {setup: 'echo {{.Id}}'}"), "");
}

#[test]
fn a_target_that_the_json_scorer_cannot_use_is_refused() {
    let eval =
        |target, keys| format!("dataset: [{{input: a, target: {target}}}]\nscorers: {{ok: {{type: json{keys}}}}}");
    Folder::new().refuses(&eval("Paris", ""), "the target is not JSON");
    Folder::new().refuses(&eval("[1, 2]", ""), "one JSON answer or several");
    assert_eq!(Folder::new().samples(&eval("[1, 2]", ", ignore_target: true")).len(), 1);
}

#[test]
fn only_what_differs_between_epochs_may_read_the_epoch() {
    let (folder, rows) = (Folder::new(), "dataset: [{input: a, target: b}]\nepochs: 3");
    let [sample] = &folder.samples(&format!("{rows}\ninput: 'Try {{{{ epoch }}}}'"))[..] else { panic!() };
    assert_eq!(json!([1, 2, 3].map(|epoch| sample.input_in(epoch))), json!(["Try 1", "Try 2", "Try 3"]));
    assert_eq!(folder.samples(&format!("{rows}\ninput: 'An epoch: {{{{ row.input }}}}'"))[0].later_inputs, []);
    for key in ["id", "target", "group_by"] {
        folder.refuses(
            &format!("{rows}\n{key}: '{{{{ epoch }}}}'"),
            "`epoch` is undefined at this key, which is settled",
        );
    }
}

#[test]
fn a_param_is_never_text_by_accident() {
    let eval = |values| format!("dataset: [{{input: a, target: b}}]\nparams: {{p: {values}}}");
    Folder::new().refuses(&eval("[3.9, 3.10]"), "params.p[1]: `3.10` could be a number or text");
    assert_eq!(Folder::new().submit(&eval("[[1e-3, 1.0, 007]]")).eval.params["p"], json!([0.001, 1.0, "007"]));
}

#[test]
fn common_mistakes_are_named() {
    let folder = Folder::new();
    folder.write("rows.csv", "Question,Answer\na,b\nc,d\n");
    assert!(folder.open("rows.csv", &Options::default()).unwrap_err().contains("this is a dataset"));
    for (part, words) in [
        ("prompt: Hello", "did you mean `input`?"),
        ("target: '{{ answer }}'", "did you mean `row.answer`?"),
        ("scorers: [exact]", "each to a map, such as `{type: …}`"),
        ("limits: {time: 5m}", "(seconds)"),
        ("tools: {t: {schema: {city: string}, run: 'true'}}", "JSON Schema ignores these keys"),
        ("name:\u{a0}mine", "no-break space"),
    ] {
        folder.refuses(&format!("{part}\ndataset: rows.csv"), words);
    }
    folder.refuses("dataset: rows.csv\ninput: Solve $question\ntarget: '{{ row.answer }}'", "{{ row.Question }}");
    let notes = folder.submit("dataset: rows.csv\ninput: Solve it\ntarget: '{{ row.answer }}'").notes;
    assert!(notes.concat().contains("the same for every sample"));
}

#[test]
fn a_command_cannot_run_a_file_that_is_not_sent() {
    let folder = Folder::new();
    let eval = |sandbox| {
        format!(
            "dataset: [{{input: a}}]\nscorers: {{ok: {{type: command, run: python3 check.py}}}}\nsandbox: {sandbox}"
        )
    };
    assert_eq!(folder.submit(&eval("{}")).notes, [""; 0], "the agent may write it");
    folder.write("check.py", "").refuses(&eval("{}"), "scorers.ok.run: `check.py` is beside the eval");
    for may_be_there in ["{image: mine}", "{}\ntools: {bash: {builtin: bash}}"] {
        folder.refuses(&eval(may_be_there), "is not sent");
    }
    assert_eq!(folder.submit(&eval("{setup: cp /opt/check.py .}")).notes, [""; 0]);
    assert_eq!(folder.submit(&eval("{files: {/workspace/check.py: {path: check.py}}}")).notes, [""; 0]);
}

#[test]
fn an_override_is_treated_as_the_eval_is() {
    let (folder, rows) = (Folder::new(), "dataset: [{id: a, input: q, target: b}, {id: b, input: q, target: b}]");
    let judge = "{type: judge, model: other/judge, rubric: Right?, generate: {seed: '{{ params.seed }}'}}";
    let own = format!("{{scorers: {{ok: {judge}}}, sandbox: {{healthcheck: 'true'}}}}");
    let eval = folder.submit(&format!("{rows}\n{EXACT}\nparams: {{seed: 7}}\noverrides: {{a: {own}}}")).eval;
    assert_eq!(json!(eval.overrides["a"])["scorers"]["ok"]["generate"], json!({"seed": 7}));
    let diagnostic =
        crate::spec::Places::default().diagnostic_with_model(&eval.compile(&Default::default()), "other/judge", "");
    assert_eq!(diagnostic.key.unwrap(), "overrides.a.scorers.ok.model");
    folder.refuses(&format!("{rows}\noverrides: {{a: {{agent: {{run: x, user: bob}}}}}}"), "overrides.a.agent.user");
    folder.refuses(&format!("{rows}\nuser: [Hi]\noverrides: {{a: {{agent: {{run: x}}}}}}"), "replaces the loop");
}

#[test]
fn the_default_sandbox_is_needed_unless_every_sample_has_its_own() {
    let plan = |overrides: &str| {
        let rows = "dataset: [{id: a, input: q, target: b}, {id: b, input: q, target: b}]";
        let eval = format!("{rows}\ntools: {{bash: {{builtin: bash}}}}\noverrides: {{{overrides}}}");
        Folder::new().submit(&eval.replace("OWN", "{sandbox: {image: x}}")).compile(&Default::default())
    };
    assert_eq!(plan("a: OWN").lane().as_str(), "agent+bubblewrap+docker+provider:mock");
    assert_eq!(plan("a: OWN, b: {limits: {turns: 1}}").lane().as_str(), "agent+bubblewrap+docker+provider:mock");
    assert_eq!(plan("a: OWN, b: OWN").lane().as_str(), "agent+docker+provider:mock");
}

#[test]
fn a_variable_that_only_a_shell_would_expand_is_refused() {
    let (folder, rows) = (Folder::new(), "dataset: [{input: a, target: b}]");
    for env in ["PATH: '/opt/bin:$PATH'", "PYTHONPATH: 'lib:${PYTHONPATH:-}'", "CACHE: $HOME/cache", "KEY: ~/key"] {
        for part in [
            "sandbox: {env: ENV}",
            "sandbox: {image: x, services: {db: {image: y, env: ENV}}}",
            "scorers: {ok: {type: command, run: x, env: ENV}}",
            "overrides: {'1': {agent: {run: x, env: ENV}}}",
        ] {
            folder.refuses(&format!("{rows}\n{}", part.replace("ENV", &format!("{{{env}}}"))), "is not expanded here");
        }
    }
    let kept = "sandbox: {env: {PASSWORD: pa$Sword, CODE: 'ls $HOME/a', TEXT: \"{{ '$TEXT' }}\"}}";
    assert_eq!(folder.submit(&format!("{rows}\n{kept}")).eval.sandbox.env.len(), 3);
}

fn choosing(sample: &[&str], skip: &[&str], limit: Option<usize>) -> Options {
    let [sample, skip] = [sample, skip].map(|globs| globs.iter().map(ToString::to_string).collect());
    Options { ids: IdGlobs { sample, skip }, limit, ..Options::default() }
}

fn ids_of(submissions: &[Submission]) -> String {
    Vec::from_iter(samples_of(&submissions[0]).into_iter().map(|sample| sample.id)).join(" ")
}

#[test]
fn globs_choose_by_id_before_the_limit() {
    let folder = Folder::new();
    let rows = ["a/1", "a/2", "b[1]", "b1", "c[", "d"].map(|id| json!({"id": id, "input": id, "target": "t"}));
    let eval = format!("dataset: {}", json!([&rows[..], &[json!({"id": "no input"})]].concat()));
    let chosen = |sample, skip, limit| folder.sweep(&eval, &choosing(sample, skip, limit)).map(|all| ids_of(&all));
    assert_eq!(chosen(&["a*", "d"], &["*/1"], None).unwrap(), "a/2 d");
    assert_eq!(chosen(&["b[1]", "c[", "a**2"], &[], None).unwrap(), "a/2 b[1] b1 c[");
    assert_eq!(chosen(&[], &["a/?", "no *"], Some(1)).unwrap(), "b[1]");
    let ids = "the ids are `a/1`, `a/2`, `b[1]`, `b1`, `c[` and 2 more";
    assert_eq!(chosen(&["a*", "A*"], &[], Some(1)).unwrap_err(), format!("--sample `A*` matches no sample; {ids}"));
    assert!(chosen(&["d"], &["x"], None).unwrap_err().starts_with("--skip `x` matches no sample"));
    assert_eq!(chosen(&["d"], &["?"], None).unwrap_err(), "--skip leaves no sample");
}

#[test]
fn a_harbor_task_that_is_left_out_cannot_refuse_the_set() {
    let folder = Folder::new();
    for (name, config) in [("a", "not toml ["), ("b", "[task]\nname = 'org/named'"), ("c", ""), ("d", "")] {
        let write = |file, text| folder.write(&format!("tasks/{name}/{file}"), text);
        for (file, text) in [("task.toml", config), ("instruction.md", "Do it."), ("environment/Dockerfile", "FROM x")]
        {
            write(file, text);
        }
        write("tests/test.sh", "");
        write("solution/solve.sh", "");
    }
    let chosen = |sample, skip, limit| {
        folder.open("tasks", &Options { oracle: true, ..choosing(sample, skip, limit) }).map(|all| ids_of(&all))
    };
    assert!(chosen(&[], &[], None).is_err());
    assert_eq!(chosen(&[], &["a", "d"], Some(1)).unwrap(), "org/named");
    assert_eq!(chosen(&["org/*", "d"], &[], None).unwrap(), "org/named d");
    assert!(chosen(&["b"], &[], None).unwrap_err().contains("the ids are `a`, `org/named`, `c`, `d`"));
}
