//! Where images and tasks come from, and what a task's containers share.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use evalq_core::report::RunStatus;
use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::{Cluster, Lab, RUNTIMES, free_address, test_image, until};

const PASSWORD: &str = "pull-5e1f0c77";
/// `me`, with that password.
const HTPASSWD: &str = r"me:$2b$04$9mVz7HeqVGwzpkBlguIDHeEx.hFbnSDABZXPBPkkGZIs/J0gSZyFy";

fn shell(lab: &Lab, script: &str) -> String {
    let mut shell = Command::new("bash");
    shell.args(["-ec", script]).current_dir(lab.path(""));
    lab.start(&mut shell).exits(0).stdout.trim().into()
}

/// A task with no network, whose reward says whether `check` passes.
fn task(lab: &Lab, folder: &str, solution: &str, check: &str) {
    let write = |file: &str, content: &str| lab.write(&format!("{folder}/{file}"), content);
    write("task.toml", "[environment]\nnetwork_mode = 'no-network'");
    write("instruction.md", "Do it.");
    write("environment/Dockerfile", &format!("FROM {}", test_image()));
    write("solution/solve.sh", &format!("#!/bin/bash\n{solution}"));
    write("tests/test.sh", &format!("#!/bin/bash\nbash -exc '{check}'; echo $((!$?)) >/logs/verifier/reward.txt"));
}

#[test]
fn a_private_image_is_pulled_with_the_users_login_which_is_never_shown_or_stored() {
    let (lab, registry) = (Lab::new(), free_address());
    lab.write("htpasswd", HTPASSWD);
    let config = json!({"version": "0.1", "http": {"addr": registry}, "storage": {"inmemory": {}},
        "auth": {"htpasswd": {"realm": "test", "path": lab.path("htpasswd")}}});
    lab.write("registry.yml", config.to_string());
    let _server = lab.start(Command::new("docker-registry").arg("serve").arg(lab.path("registry.yml")));
    until("the registry listens", || std::net::TcpStream::connect(registry).is_ok());
    let image = format!("{registry}/private");
    shell(
        &lab,
        &format!(
            "echo {registry} > note; tar c note | docker import - {image}; export DOCKER_CONFIG=login
        docker login -u me --password-stdin {registry} <<< {PASSWORD}; docker push {image}; docker rmi {image}"
        ),
    );

    let run = |sandbox: Value, code| {
        let scorers = json!({"ok": {"type": "command", "run": format!("grep {registry} /note")}});
        let output = lab
            .start_run(json!({"dataset": [{"input": "Hi"}], "sandbox": sandbox, "scorers": scorers}), &[])
            .exits(code);
        assert!(!output.stdout.contains(PASSWORD) && !output.stderr.contains(PASSWORD));
        output
    };
    lab.write(".docker/config.json", json!({"credsStore": "absent"}).to_string());
    let refusal = run(json!({"image": image}), 2).stderr;
    assert!(refusal.contains("cannot be pulled") && refusal.contains("docker-credential-absent"), "{refusal}");

    let answer = json!({"Username": "me", "Secret": PASSWORD});
    lab.write("bin/docker-credential-own", format!("#!/bin/sh\n[ $1$(cat) = get{registry} ] && echo '{answer}'"));
    fs::set_permissions(lab.path("bin/docker-credential-own"), Permissions::from_mode(0o755)).unwrap();
    lab.set_env("PATH", format!("{}:{}", lab.path("bin").display(), std::env::var("PATH").unwrap()));
    let helpers = json!({"credsStore": "absent", "credHelpers": {registry.to_string(): "own"}});
    lab.write(".docker/config.json", helpers.to_string());
    lab.write("app/Dockerfile", format!("FROM {image} AS private\nFROM {}\nCOPY --from=private note /", test_image()));
    assert_eq!(run(json!({"build": "app"}), 0).json::<RunStatus>().scores["ok"].mean, Some(1.));

    // It is pulled, and then has nothing to run.
    shell(&lab, &format!("docker rmi {image}"));
    lab.set_env("DOCKER_CONFIG", lab.path("login").display());
    for runtime in RUNTIMES {
        lab.set_env("EVALQ_SANDBOX_RUNTIME", runtime);
        lab.set_env("EVALQ_SANDBOX_DIR", lab.path(".evalq/sandboxes").display());
        assert!(run(json!({"image": image}), 1).stdout.contains("neither bash nor sh"));
        assert_eq!(shell(&lab, &format!("docker images -q {image}")).is_empty(), runtime == "native");
    }
    shell(&lab, &format!("docker rmi {image}; test -d .evalq; ! grep -r {PASSWORD} .evalq"));
}

const COMPOSE: &str = "
services:
  main:
    build: {context: ., target: wanted, args: [WORD=given]}
    volumes:
      - ./data:/data
      - ./data/seed:/etc/seed:ro
      - ./notes:/notes
      - {type: volume, source: results, target: /results, read_only: true}
  helper:
    build: {context: ./data, dockerfile: ../helper.Dockerfile}
    command: [sh, -c, 'until [ -s /in/asked ]; do sleep 0.1; done; cat /in/asked /notes > /out/.a; touch /in/no; mv /out/.a /out/answer']
    volumes: ['../environment/data:/in:ro', './notes:/notes:ro', 'results:/out']
volumes:
  results:
";

fn task_with_volumes(lab: &Lab, solution: &str, check: &str) {
    task(lab, "t", solution, check);
    let write = |file: &str, content: &str| lab.write(&format!("t/environment/{file}"), content);
    write("docker-compose.yaml", COMPOSE);
    write("Dockerfile", &format!("FROM {} AS wanted\nARG WORD\nENV WORD=$WORD\nFROM wanted\nRUN false", test_image()));
    write("helper.Dockerfile", &format!("FROM {}", test_image()));
    write("data/seed", "seed\n");
    write("notes", "first\n");
}

#[test]
fn compose_volumes_are_shared_copies_on_a_cluster() {
    RUNTIMES.into_iter().for_each(share_volumes);
}

fn share_volumes(runtime: &str) {
    let lab = Lab::with_settings("[policy]\nbuilds = true").on(runtime);
    let solution = "echo changed > /etc/seed; touch /results/no; echo second >> /notes; echo $WORD > /data/asked
        until [ -e /results/answer ]; do sleep 0.1; done";
    let check = r#"test "$(cat /etc/seed /results/* | xargs)" = "seed given first second"; test ! -e /data/no"#;
    task_with_volumes(&lab, solution, check);
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    let run: RunStatus = lab.json(&["run", "t", "--oracle"]);
    assert_eq!(run.scores["reward"].mean, Some(1.), "{:?}", lab.results(&run));
    assert_eq!(shell(&lab, "cd t/environment; ls data; cat notes"), "seed\nfirst");

    std::os::unix::fs::symlink("../..", lab.path("t/environment/link")).unwrap();
    for source in ["../..", "./link", "~/a", &lab.path("t").to_string_lossy()] {
        lab.write("t/environment/docker-compose.yaml", format!("services: {{main: {{volumes: ['{source}:/a']}}}}"));
        assert!(lab.evalq(&["validate", "t", "--oracle"]).exits(2).stderr.contains("outside the task's folder"));
    }
}

#[test]
fn the_volumes_of_a_killed_run_are_removed_by_the_next() {
    let lab = Lab::new().on("docker");
    task_with_volumes(&lab, "sleep 987", "true");
    let mut killed = lab.evalq(&["run", "t", "--oracle"]);
    until("the run exists", || lab.command(&["status", "latest"]).output().unwrap().status.success());
    let run: RunStatus = lab.json(&["status", "latest"]);
    let count =
        |kind: &str| shell(&lab, &format!("docker {kind} ls -q --filter label=evalq.run={}", run.id)).lines().count();
    until("both containers run", || count("container") == 2);
    assert_eq!(count("volume"), 4);
    killed.kill();
    until("the containers end", || count("container") == 0);
    task(&lab, "next", "", "true");
    lab.json::<RunStatus>(&["run", "next", "--oracle"]);
    until("the volumes are gone", || count("volume") == 0);
}

#[test]
fn tasks_come_from_a_repository_or_a_registry_and_the_run_names_their_commit() {
    let lab = Lab::with_settings("[policy]\nbuilds = true");
    task(&lab, "repo/tasks/one", "touch /done", "test -e /done");
    let commit = shell(
        &lab,
        "cd repo; git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a; git rev-parse HEAD",
    );
    let url = format!("file://{}", lab.path("repo").display());
    let tasks = json!([{"name": "one", "git_url": url, "git_commit_id": commit, "path": "tasks/one"}]);
    let registry = axum::Json(json!([{"name": "org/repo", "version": "1.0", "description": "", "tasks": tasks}]));
    let server = Server::http(axum::Router::new().route("/registry.json", axum::routing::get(registry)));
    let registry = format!("{}/registry.json", server.url());
    lab.write("repo.yaml", "harbor: org/repo@1.0");
    for source in [&[&*url][..], &["org/repo", "--registry", &registry], &["repo.yaml", "--registry", &registry]] {
        let run: RunStatus = lab.json(&[&["run", "--oracle"], source].concat());
        assert_eq!((run.name.as_str(), run.scores["reward"].mean), ("repo", Some(1.)));
        assert_eq!(json!(run.sources), json!([{"url": url, "commit": commit}]));
        assert_eq!(lab.results(&run)[0].sample_id, "one");
    }
    let cluster = Cluster::new(&lab);
    let submitted: RunStatus = lab.json(&["submit", "--oracle", &url]);
    assert_eq!(submitted.sources[0].commit, commit);
    drop(cluster);
    assert!(shell(&lab, "ls .cache/evalq/tasks").lines().all(|name| name.starts_with(&commit)));
}

#[test]
fn no_eval_file_turns_on_setuid() {
    let lab = Lab::new();
    let sandbox = json!({"image": test_image(), "docker_defaults": true});
    let scorer = json!({"type": "command", "run": "true", "where": "clean", "sandbox": sandbox});
    for mut spec in [json!({"sandbox": sandbox}), json!({"overrides": {"1": {"scorers": {"own": scorer}}}})] {
        spec["dataset"] = json!([{"input": "Hi"}]);
        let refusal = lab.evalq(&["validate", lab.eval(spec)]).exits(2).stderr;
        assert!(refusal.contains("only Harbor tasks"), "{refusal}");
    }
}
