//! Which certificates of a real Postgres are accepted.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::{Lab, Service};

/// Gives the server a certificate for another host's name, from the authority in `ours.pem`. Then it prints the URL,
/// and stops the server when stdin closes.
const SERVE: &str = r#"
    trap '"$0" down' EXIT
    "$0" up postgres >&2
    data=$EVALQ_SERVICES_DIR/postgres
    make() { openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 "$@" 2>/dev/null; }
    make -subj /CN=ours -keyout ours.key -out ours.pem
    make -subj /CN=theirs -keyout theirs.key -out theirs.pem
    make -subj /CN=db.test -CA ours.pem -CAkey ours.key -keyout "$data/server.key" -out "$data/server.crt" \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:db.test
    chown --reference "$data" "$data"/server.*
    echo 'ssl = on' >>"$data/postgresql.conf"
    "$0" stop postgres >&2
    "$0" up postgres >&2
    "$0" env postgres
    cat
"#;

#[test]
fn a_root_certificate_is_checked_as_libpq_checks_it() {
    let (lab, folder) = (Lab::new(), TempDir::with_prefix("evalq-services-").unwrap());
    let mut serve = Command::new("bash");
    serve.args(["-ec", SERVE, concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/services")]).current_dir(lab.path(""));
    serve.env("EVALQ_SERVICES_DIR", folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = serve.spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let export = lines.next().expect("Postgres did not start").unwrap();
    let url = export.split_once('=').unwrap().1;

    for service in [Service::RabbitMq, Service::Redis] {
        lab.set_env(&format!("EVALQ_{}", service.setting()), service.shared_url());
    }
    let finds = |query: &str, variables: &[(&str, &str)], words: &str| {
        let mut doctor = lab.command(&["doctor"]);
        doctor.env("EVALQ_DATABASE_URL", format!("{url}?{query}")).envs(variables.iter().copied());
        let report = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
        let line = report.lines().find(|line| line.contains("postgres")).unwrap_or_default();
        assert!(line.contains(words), "{query} {variables:?}: {report}");
    };
    finds("sslmode=require", &[], "answers");
    finds("sslmode=require&sslrootcert=ours.pem", &[("PGSSLROOTCERT", "theirs.pem")], "answers");
    finds("sslmode=require&sslrootcert=theirs.pem", &[], "UnknownIssuer");
    finds("sslmode=require", &[("PGSSLROOTCERT", "theirs.pem")], "UnknownIssuer");
    finds("sslrootcert=theirs.pem", &[("PGSSLMODE", "require")], "UnknownIssuer");
    finds("sslmode=require&sslrootcert=lost.pem", &[], "`lost.pem` cannot be read");
    finds("sslmode=verify-full&sslrootcert=ours.pem", &[], "not valid for name");
    finds("", &[("PGSSLROOTCERT", "system")], "UnknownIssuer");
    finds("sslmode=require&sslrootcert=system", &[], "only with `sslmode=verify-full`");
    finds("", &[("PGSSLMODE", "verify_full")], "must be one of");
    lab.write(".postgresql/root.crt", std::fs::read(lab.path("theirs.pem")).unwrap());
    finds("sslmode=require", &[], "UnknownIssuer");
    assert!(server.wait().unwrap().success());
}
