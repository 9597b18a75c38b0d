use std::path::Path;

use indexmap::IndexMap;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::variables::Variables;
use crate::options::Options;
use crate::spec::Extensions;
use crate::submission::tests::{Folder, brief, samples_of};
use crate::submission::{Submission, UPLOAD_MEDIA_TYPE};
use crate::template::{Context, Templates};

fn oracle() -> Options {
    Options { oracle: true, ..Options::default() }
}

fn examples(inner: &str, options: &Options) -> Submission {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/harbor").join(inner);
    Submission::from_path(&folder, options).unwrap().remove(0)
}

/// A task with this task.toml, and otherwise the least that is valid.
fn task(config: &str) -> Folder {
    let folder = Folder::new();
    folder.write("t/task.toml", config).write("t/instruction.md", "Do it.").write("t/environment/Dockerfile", "FROM x");
    folder.write("t/tests/test.sh", "").write("t/solution/solve.sh", "");
    folder
}

fn settings(folder: &Folder, options: &Options) -> Value {
    json!(folder.open("t", options).unwrap()[0].eval.overrides["t"])
}

#[test]
fn the_examples_convert_and_survive_an_upload() {
    let submission = examples("", &oracle());
    assert_eq!((submission.sample_count, &submission.eval.model), (11, &None));
    assert!(matches!(&submission.notes[..], [only] if only.contains("internet") && only.contains("in 1 of")));
    let tasks = json!(submission.eval.overrides);
    for (pointer, expected) in [
        ("/agent-timeout/limits/time", json!(10.0)),
        ("/agent-timeout/sandbox/build", json!("agent-timeout/environment")),
        ("/agent-timeout/steps/0/solution/files/~1solution~1", json!({"path": "agent-timeout/solution"})),
        ("/agent-timeout/scorers/reward/where", json!("live")),
        ("/agent-timeout/scorers/reward/value", json!("reward")),
        ("/agent-timeout/scorers/reward/files", json!({"/tests/": {"path": "agent-timeout/tests"}})),
        ("/background-server/sandbox/healthcheck/timeout", json!(93.0)),
        ("/compose-service/sandbox/network", json!("public")),
        ("/compose-service/sandbox/env", json!({"CATALOGUE": "http://catalogue:8000"})),
        ("/compose-service/sandbox/services/catalogue/command", json!(["python3", "-m", "http.server", "8000"])),
        ("/compose-service/sandbox/services/catalogue/healthcheck/timeout", json!(60.0)),
        ("/limited-user/steps/0/user", json!("builder")),
        ("/limited-user/sandbox/memory", json!(512 << 20)),
        ("/limited-user/scorers/reward/user", json!("root")),
        ("/prebuilt-image/sandbox/image", json!("evalq-test:latest")),
        ("/prebuilt-image/sandbox/files/.", json!({"path": "prebuilt-image/environment"})),
        ("/separate-verifier/scorers/reward/where", json!("clean")),
        ("/separate-verifier/scorers/reward/carry", json!(["/logs/artifacts", "/app/answer.txt"])),
        ("/separate-verifier/scorers/reward/sandbox/build", json!("separate-verifier/environment")),
        ("/variables/steps/0/solution/env/OUTPUT", json!("/app/said.txt")),
        ("/variables/scorers/reward/env/EXPECTED", json!("good morning")),
        ("/verifier-image/scorers/reward/sandbox/build", json!("verifier-image/tests")),
    ] {
        assert_eq!(tasks.pointer(pointer), Some(&expected), "{pointer}");
    }
    assert_eq!(submission.eval.task("limited-user").sandbox.network, evalq_core::plan::Network::None);
    assert!(tasks["verifier-image"]["scorers"]["reward"]["files"].is_null());
    assert!(tasks["separate-verifier"]["scorers"]["reward"]["sandbox"]["files"]["/solution"].is_null());

    let mut body = Vec::new();
    submission.write_upload(&mut body).unwrap();
    let received = Submission::from_upload(body.as_slice(), UPLOAD_MEDIA_TYPE, &Extensions::default()).unwrap();
    assert_eq!((json!(received.eval), received.assets.len()), (json!(submission.eval), submission.assets.len()));
}

#[test]
fn a_model_gets_bash_and_never_the_solution() {
    let submission = examples("hello-file", &Options { models: vec!["a/b".into()], ..Options::default() });
    let instruction = "Write `Hello, {{ name }}!` to /app/greeting.txt, braces and all.\n";
    assert_eq!(brief(&samples_of(&submission)), [format!("evalq/hello-file|{instruction}|")]);
    assert_eq!(submission.assets.iter().map(|asset| asset.name.as_str()).collect::<Vec<_>>(), ["environment", "tests"]);
    assert!(submission.eval.tools.contains_key("bash") && submission.eval.tasks().all(|task| task.agent.is_none()));
    assert!(task("").open("t", &Options::default()).unwrap_err().contains("either --model, or --oracle"));
}

#[test]
fn text_stays_text() {
    for text in ["{{ 7 * 7 }}", "{% endraw %} }} {# \" ' \\ \n\u{1}é", "${#list}"] {
        let rendered = Templates::default().render(&super::literal(text), &Context::new(&json!({})));
        assert_eq!(rendered.unwrap(), text);
    }
}

#[test]
fn a_host_variable_is_read_only_when_it_is_named() {
    let folder = task("[environment.env]\nA = '${KEY:-plain}'\nB = 'x${KEY}'");
    let literal = r#"{{ "x${KEY}" }}"#;
    assert_eq!(settings(&folder, &oracle())["sandbox"]["env"], json!({"A": "plain", "B": literal}));

    let passing = Options { pass_env: vec!["KEY".into(), "UNUSED".into()], ..oracle() };
    let compose = |main: &str| folder.write("t/environment/docker-compose.yaml", format!("services: {{main: {main}}}"));
    let sandbox = &settings(compose("{environment: {C: 'u:$A@host'}}"), &passing)["sandbox"];
    assert_eq!(sandbox["env"], json!({"A": "${KEY}", "B": literal, "C": "u:${KEY}@host"}));
    assert_eq!(sandbox["pass_env"], json!(["KEY"]));
    for main in ["{user: $KEY}", "{build: {args: [KEY]}}", "{build: {args: [A]}}"] {
        assert!(compose(main).open("t", &passing).unwrap_err().contains("outside `environment`"), "{main}");
    }

    let diagnostics = task("[verifier.env]\nA = '${KEY}'").open("t", &oracle()).unwrap_err();
    assert!(diagnostics.starts_with("t/task.toml:2:1: verifier.env.A") && diagnostics.contains("--pass-env KEY"));
    for environment in ["[KEY]", "{A: 'x$KEY'}", "{KEY: null}"] {
        let folder = task("");
        folder
            .write("t/environment/docker-compose.yaml", format!("services: {{main: {{environment: {environment}}}}}"));
        assert!(folder.open("t", &oracle()).unwrap_err().contains("--pass-env KEY"));
    }
}

#[test]
fn compose_variables_take_their_usual_forms() {
    let own = IndexMap::from([("SET".to_owned(), "$x".to_owned()), ("EMPTY".into(), String::new())]);
    let fill = |text| Variables::new(&[]).interpolate(text, &own);
    assert_eq!(fill("$SET/${SET}$$SET $1 ${EMPTY:-a}${EMPTY-b}${NO-c} $").unwrap(), "$x/$x$SET $1 ac $");
    assert_eq!(
        fill("${SET:+a}${EMPTY:+b}${EMPTY+c}${NO+d} ${NO:-${NO:-$SET}/{e}} ${SET:-$NO}").unwrap(),
        "ac $x/{e} $x"
    );
    let deep = "${NO:-".repeat(100_000) + &"}".repeat(100_000);
    assert!(["${NO:?why}", "${SET/a/b}", "${NO:-$NO}", "${SET", &deep].iter().all(|text| fill(text).is_err()));
}

#[test]
fn a_file_of_variables_may_have_any_line_ending() {
    let folder = task("");
    folder.write("t/environment/docker-compose.yaml", "services: {main: {env_file: e}}");
    for ending in ["\n", "\r\n", "\r"] {
        folder.write("t/environment/e", ["# A comment", "A=", "B=b # too", "", "C='c'", "D="].join(ending));
        assert_eq!(settings(&folder, &oracle())["sandbox"]["env"], json!({"A": "", "B": "b", "C": "c", "D": ""}));
    }
}

#[test]
fn a_fault_in_a_file_of_variables_is_named_by_its_line_and_never_quoted() {
    let folder = task("");
    folder.write("t/environment/docker-compose.yaml", "services: {main: {env_file: e}}");
    let doubling = |times| "A=hunter2\n".to_owned() + &"A=$A$A\n".repeat(times);
    let copying = doubling(16) + &String::from_iter((0..100).map(|n| format!("B{n}=$A\n")));
    for (text, words) in [
        ("A=1\r\n\r\nB='hunter2\r\n", "line 3: this is not `NAME=VALUE`"),
        ("A='1\n2'\nmy hunter2", "line 3: this is not"),
        ("KEY\n", "line 1: this reads the host's variable KEY"),
        (&doubling(40), "over 16 MiB"),
        (&copying, "over 16 MiB"),
    ] {
        let refusal = folder.write("t/environment/e", text).open("t", &oracle()).unwrap_err();
        assert!(refusal.contains(words) && !refusal.contains("hunter2"), "{refusal}");
    }
}

#[test]
fn a_malformed_trajectory_is_refused_before_anything_runs() {
    let folder = task("");
    folder.write("t/trajectory.json", r#"{"steps": [{"source": "user", "message": 5}]}"#);
    folder.write("tasks.yaml", "harbor: t\nagent: codex");
    folder.write(
        "rows.yaml",
        "name: a\ndataset: [{input: a, target: a}]\nscorers: {ok: {type: exact}}\n".to_owned()
            + "agent: {run: go, trajectory: t/trajectory.json}",
    );
    for eval in ["t", "tasks.yaml", "rows.yaml"] {
        let refusal = folder.open(eval, &model()).unwrap_err();
        assert!(refusal.contains("trajectory.json") && refusal.contains("steps[0].message"), "{refusal}");
    }
}

#[test]
fn what_evalq_lacks_is_refused_by_name() {
    let refused = |folder: &Folder, words: &str| {
        let diagnostics = folder.open("t", &oracle()).map(drop).expect_err(words);
        assert!(diagnostics.contains("does not support") && diagnostics.contains(words), "{diagnostics}");
    };
    for (config, words) in [
        ("[environment]\ngpus = 1", "task.toml:2:1: environment.gpus: evalq does not support GPUs"),
        ("[environment]\nos = 'windows'", "windows containers"),
        ("[verifier.environment]\ngpus = 2", "GPUs"),
        ("artifacts = [{source = '/a', service = 'db'}]\n[verifier.environment]", "another service"),
    ] {
        refused(&task(config), words);
    }
    for (services, words) in [
        ("{main: {volumes: ['/a:/a']}}", "host mounts"),
        ("{db: {image: a, privileged: true}}", "privileged"),
        ("{db: {image: a, cap_add: [NET_ADMIN]}}", "services.db.cap_add"),
        ("{db: {image: a, depends_on: {b: {condition: service_completed_successfully}}}}", "to exit"),
        ("{db: {image: a, deploy: {resources: {reservations: {devices: [a]}}}}}", "`reservations`"),
        ("{db: {image: a, networks: [a]}}\nnetworks: {a: {}}", "keep services apart"),
        ("{main: {networks: [a]}}\nnetworks: {a: {internal: true}}", "`internal`"),
    ] {
        refused(task("").write("t/environment/docker-compose.yaml", format!("services: {services}")), words);
    }
    refused(task("").write("t/environment/Dockerfile", "FROM x\nENTRYPOINT [\"/init\"]"), "process 1");

    let harmless = task("[environment]\ngpus = 0\nmcp_servers = []\ncolour = 'red'\n[metadata]\nmade = 2025-01-01");
    assert!(harmless.open("t", &oracle()).unwrap()[0].notes[0].contains("`environment.colour`"));
}

#[test]
fn a_broken_task_is_reported_and_never_skipped() {
    for file in ["task.toml", "instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile"] {
        let folder = task("");
        std::fs::remove_file(folder.path("t").join(file)).unwrap();
        let name = file.rsplit('/').next().unwrap();
        assert!(folder.open("", &oracle()).unwrap_err().contains(name), "{file}");
    }
    let folder = task("");
    std::fs::rename(folder.path("t/instruction.md"), folder.path("outside.md")).unwrap();
    std::os::unix::fs::symlink("../outside.md", folder.path("t/instruction.md")).unwrap();
    assert!(folder.open("t", &oracle()).unwrap_err().contains("outside the eval's folder"));
}

#[test]
fn a_task_cannot_link_to_the_keys_or_settings_beside_it() {
    for (private, opened) in [(".env", "."), ("evalq.toml", "."), ("t/.env", "e.yaml")] {
        let folder = task("");
        folder.write(private, "KEY=secret").write("e.yaml", "harbor: t");
        std::fs::remove_file(folder.path("t/instruction.md")).unwrap();
        std::os::unix::fs::symlink(format!("../{private}"), folder.path("t/instruction.md")).unwrap();
        assert!(folder.open(opened, &oracle()).unwrap_err().contains("a link to keys"), "{private}");
    }
}

fn model() -> Options {
    Options { models: vec!["a/b".into()], ..Options::default() }
}

#[test]
fn each_phase_has_its_own_network() {
    let networks = |config: &str| {
        let sandbox = &settings(&task(config), &oracle())["sandbox"];
        json!(["setup_network", "network", "scoring_network"].map(|key| &sandbox[key]))
    };
    let listed = "[agent]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['PyPI.org', '*.debian.org']";
    assert_eq!(networks(listed), json!(["public", {"allow": ["pypi.org", "*.debian.org"]}, "public"]));
    let late = "environment.allow_internet = false\nverifier.network_mode = 'public'";
    assert_eq!(networks(late), json!([null, "none", "public"]));
    let stray = task("[agent]\nallowed_hosts = ['a.org']").open("t", &oracle()).unwrap_err();
    assert!(stray.starts_with("t/task.toml:2:1: agent.allowed_hosts"), "{stray}");
}

#[test]
fn an_agent_gets_the_servers_the_skills_and_the_trajectory_and_the_oracle_none() {
    let server = "{name = 'm', transport = 'http', url = 'http://m/mcp', headers = {Authorization = 'Bearer ${KEY}'}}";
    let folder = task(&format!("[environment]\nskills_dir = '/skills'\nmcp_servers = [{server}]"));
    folder.write("t/trajectory.json", r#"{"steps": [{"source": "user", "message": "Hello"}]}"#);
    assert_eq!(brief(&samples_of(&folder.open("t", &oracle()).unwrap()[0])), ["t|Do it.|"]);

    let passing = Options { pass_env: vec!["KEY".into()], ..model() };
    assert!(folder.open("t", &passing).unwrap_err().contains("only an --agent"));
    let eval = &folder.write("e.yaml", "harbor: t\nagent: {run: go}").open("e.yaml", &passing).unwrap()[0].eval;
    let server =
        json!({"transport": "streamable-http", "url": "http://m/mcp", "headers": {"Authorization": "Bearer ${KEY}"}});
    let agent =
        json!({"run": "go", "mcp_servers": {"m": server}, "skills": "/skills", "trajectory": "t/trajectory.json"});
    assert_eq!((json!(eval.overrides["t"].agent), eval.tools.len()), (agent, 0));
}

#[test]
fn an_eval_file_may_set_only_what_applies() {
    let folder = task("[agent]\ntimeout_sec = 7\n[environment]\ncpus = 16");
    let open = |eval: &str| folder.write("e.yaml", eval).open("e.yaml", &model());
    let own = |eval| json!(open(eval).unwrap()[0].eval.overrides["t"]);
    assert_eq!(own("harbor: t\nlimits: {tokens: 5}")["limits"], json!({"turns": 1000, "time": 7.0, "tokens": 5}));
    assert_eq!(own("harbor: ./t/\nlimits: {time: 3600}")["limits"]["time"], 3600.0);
    assert_eq!(own("harbor: .\nsandbox: {cpus: 2}")["sandbox"]["cpus"], 2.0);
    for (eval, words) in [
        ("harbor: t\ndataset: a.csv", "e.yaml:2:1: dataset: Harbor tasks bring their own"),
        ("harbor: t\nsandbox: {image: a}", "sandbox.image: each Harbor task"),
        ("harbor: t\nscorers: {reward: {type: exact}}", "scorers.reward"),
        ("harbor: t\nepochs: many", "e.yaml:2:1: epochs"),
        ("harbor: t\ngenerate: {model: a}", "e.yaml:2:12: generate.model"),
        ("harbor: ..", "outside the eval's folder"),
        ("harbor: absent", "e.yaml:1:1: harbor"),
    ] {
        let refusal = open(eval).map(drop).expect_err(eval);
        assert!(refusal.contains(words), "{refusal}");
    }
    std::fs::remove_file(folder.path("t/instruction.md")).unwrap();
    std::os::unix::fs::symlink("../e.yaml", folder.path("t/instruction.md")).unwrap();
    assert!(open("harbor: t").unwrap_err().contains("outside"));
    let uploaded = Submission::from_upload(&b"harbor: t"[..], "application/yaml", &Extensions::default());
    assert!(uploaded.unwrap_err().to_string().contains("only the command line"));
}

#[test]
fn whatever_is_wrong_with_one_task_it_can_be_skipped() {
    let folder = task("");
    let broken =
        [("a", "[oops"), ("b", "environment.env = {'no name' = 'x'}"), ("c", "task.name = 'd'"), ("d", ""), ("e", "")];
    for (name, config) in broken {
        folder.write(&format!("{name}/task.toml"), config).write(&format!("{name}/instruction.md"), "Do it.");
        folder.write(&format!("{name}/environment/Dockerfile"), "FROM x").write(&format!("{name}/tests/test.sh"), "");
    }
    std::os::unix::net::UnixListener::bind(folder.path("e/environment/socket")).unwrap();
    assert!(folder.open("", &model()).unwrap_err().ends_with("4 of the 6 tasks; --skip-unsupported runs the others"));

    let submission = folder.open("", &Options { skip_unsupported: true, ..model() }).unwrap().remove(0);
    assert_eq!(brief(&samples_of(&submission)), ["d|Do it.|", "t|Do it.|"]);
    assert_eq!(Vec::from_iter(submission.skipped.iter().map(|task| &task.id)), ["a", "b", "d", "e"]);
    assert!(submission.skipped[1].reason.starts_with(r#"b: sandbox.env."no name": "#), "{:?}", submission.skipped);
    assert_eq!(submission.assets.len(), 4);
}

#[test]
fn the_reward_folder_is_open_only_to_tests_that_change_user() {
    let is_open = |script: &str| {
        let scorer = &settings(task("").write("t/tests/test.sh", script), &oracle())["scorers"]["reward"];
        scorer["harbor"]["changes_user"] == true
    };
    let changing =
        ["su a -c x", "cd /; /sbin/runuser -u a x", "  sudo -Eu a x", "echo 1 | sudo tee reward.txt", "os.setuid(1)"];
    assert_eq!(changing.map(is_open), [true; 5]);
    assert_eq!(["sudo -E A=b /bin/bash run", "subprocess.run(['x'],\n user='a')"].map(is_open), [true; 2]);
    assert_eq!(["# su a", "sudo apt-get install python3 uv", "echo tiramisu now", "sum a"].map(is_open), [false; 4]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_harborignore_leaves_out_what_git_would(
        lines in prop::collection::vec(r"!?/?(\*\*/)?(a|b|\*|\?|\[ab\]|\*\.x)(/(a|b|\*|\*\*|b\.x))?/?", 1..4),
    ) {
        let folder = task("");
        for file in ["a/a", "a/b.x", "a/b/a", "b", "b.x"] {
            folder.write(&format!("t/tests/{file}"), "");
        }
        folder.write("t/tests/.harborignore", lines.join("\n") + "\n!test.sh");
        let git = |words: &str| {
            let mut git = std::process::Command::new("git");
            String::from_utf8(git.args(words.split(' ')).current_dir(folder.path("t/tests")).output().unwrap().stdout).unwrap()
        };
        git("init -q --separate-git-dir ../../git");
        let listed = git("ls-files --others --exclude-per-directory .harborignore --exclude .harborignore");
        std::fs::remove_file(folder.path("t/tests/.git")).unwrap();
        let files = &settings(&folder, &oracle())["scorers"]["reward"]["files"];
        let mut kept = Vec::from_iter(files.as_object().unwrap().keys().map(|place| &place["/tests/".len()..]));
        kept.sort_unstable();
        prop_assert_eq!(kept, Vec::from_iter(listed.lines()));
    }
}
