//! Every rule, in every format.

use evalq_core::plan::{ScorerSpec, Size};

use super::*;

/// Entries of an eval, the key of their one error, and words of its message. `INLINE` stands for a whole inline tool.
const REFUSED: &str = r#"
modle: a/b                                   => modle => did you mean `model`?
zzz: 1                                       => zzz => choose from `name`
name: "a\nb"                                 => name => one line
name: [a]                                    => name => expected text, not a list
model: gpt                                   => model => provider/model
model: a/                                    => model => provider/model
model: " a/b"                                => model => provider/model
generate: {stream: true}                     => generate.stream => evalq sets
generate: {model: x}                         => generate.model => evalq sets
generate: {messages: []}                     => generate.messages => evalq sets
generate: {tools: []}                        => generate.tools => evalq sets
generate: {api_key: x}                       => generate.api_key => evalq.toml
epochs: 0                                    => epochs => 1 or more
epochs: 1.5                                  => epochs => whole number
epochs: "3"                                  => epochs => remove the quotes
epochs: 99999999999, reduce: pass_at_2       => epochs => the most is 10000
epochs: 2, reduce: pass_at_3                 => reduce => at least 3
reduce: pass_at_0                            => reduce => pass_at_K
params: {a: []}                              => params.a => needs one
limits: {time: 0}                            => limits.time => above 0
limits: {time: 1.0e300}                      => limits.time => the most is
limits: {time: 5m}                           => limits.time => not the text `5m`
limits: {turns: -1}                          => limits.turns => 1 or more
limits: {token: 1}                           => limits.token => did you mean `tokens`?
limits: {cost: -0.5}                         => limits.cost => above 0
budget: {tokens: 0}                          => budget.tokens => 1 or more
budget: 5                                    => budget => expected a map
submit: {mesage: x}                          => submit.mesage => did you mean `message`?
submit: maybe                                => submit => `true`, `false` or a map
id: "{{ row.id"                              => id => not valid Jinja
input: "{% if %}"                            => input => not valid Jinja
target: [a, "{{ }}"]                         => target[1] => not valid Jinja
system: "{{ a b }}"                          => system => not valid Jinja
group_by: a b                                => group_by => not valid Jinja
cluster_by: ""                               => cluster_by => not valid Jinja
user: {system: x}                            => user.model => is needed
temperature: 0                               => temperature => `generate: {temperature
dataset: {path: a, glob: b}                  => dataset.path => twice
user: {model: b, system: x}                  => user.model => provider/model
user: ["{{"]                                 => user[0] => not valid Jinja
agent: {install: x}                          => agent.run => is needed
agent: {name: codex, run: x}                 => agent.run => not both
agent: ../codex                              => agent.name => NAME@VERSION
agent: "codex@1 --pre"                       => agent.name => NAME@VERSION
agent: {run: x, args: [y]}                   => agent.args => only with `name`
agent: {name: a, mcp_servers: {s: {transport: sse}}} => agent.mcp_servers.s => needs a `url`
recipes: {a: {package: "-e .", version: "1", run: x}} => recipes.a.package => letters, digits
recipes: {a: {package: a, version: "1", run: x, sha256: [ab]}} => recipes.a.sha256 => 64
agent: {run: " "}                            => agent.run => blank
agent: {run: x, env: {1A: x}}                => agent.env.1A => variable's name
agent: {run: x}, tools: {t: {INLINE}}        => tools => `agent` replaces
agent: {run: x}, user: [hi]                  => user => `agent` replaces
monitor: {model: a/b, rubric: x, threshold: 5}                         => monitor => no `tools`
monitor: {model: a/b, rubric: x, threshold: 101}, tools: {t: {INLINE}} => monitor.threshold => the most is 100
require: {okk: {min: 1}}                     => require.okk => did you mean `ok`?
require: {ok.part: {min: 1}}                 => require."ok.part" => no scorer gives
require: {ok: {}}                            => require.ok => add `min`
require: {ok: {mni: 1}}                      => require.ok.mni => did you mean `min`?
require: {max_errored: -1}                   => require.max_errored => 0 or more

tools: [bash]                                => tools => expected a map
tools: {" ": {INLINE}}                       => tools." " => blank
tools: {"": {library: latest}}               => tools."" => blank
tools: {look up: {INLINE}}                   => tools."look up" => providers accept only
tools: {é: {INLINE}}                         => tools.é => providers accept only
tools: {Submit: {INLINE}}                    => tools.Submit => adds the `submit` tool
tools: {t: {library: latest}, T: {INLINE}}   => tools.T => only by case
tools: {t: {builtin: bash}, T: {library: 1}} => tools.T => only by case
tools: {t: 7}                                => tools.t => expected a map
tools: {t: {}}                               => tools.t => needs a source
tools: {t: {run: x}}                         => tools.t => needs a `schema`
tools: {t: {shema: {}, run: x}}              => tools.t.shema => did you mean `schema`?
tools: {t: {schema: {}}}                     => tools.t => nothing to run
tools: {t: {schema: {}, run: [x]}}           => tools.t.run => put it in quotes
tools: {t: {schema: {}, run: "a\0"}}         => tools.t.run => NUL
tools: {t: {INLINE, script: x}}              => tools.t.script => not both
tools: {t: {schema: {}, script: "{{ x }}"}}  => tools.t.script => cannot be a template
tools: {t: {schema: [1], run: x}}            => tools.t.schema => must be a map
tools: {t: {schema: object, run: x}}         => tools.t.schema => must be a map
tools: {t: {schema: {type: objekt, title: "{{ x }}"}, run: x}} => tools.t.schema => not valid JSON Schema
tools: {t: {schema: {type: string}, run: x}} => tools.t.schema.type => must be `object`
tools: {t: {schema: {$ref: a.json}, run: x}} => tools.t.schema => outside this schema
tools: {t: {schema: {title: "{{"}, run: x}}  => tools.t.schema.title => not valid Jinja
tools: {t: {INLINE, description: [1]}}       => tools.t.description => expected text
tools: {t: {INLINE, description: 1}}         => tools.t.description => expected text
tools: {t: {INLINE, description: true}}      => tools.t.description => expected text
tools: {t: {INLINE, native: web_search}}     => tools.t => `native` and an inline
tools: {t: {INLINE, library: latest}}        => tools.t => `library` and an inline
tools: {t: {builtin: bash, library: 1}}      => tools.t => one source
tools: {t: {function: "a.py:f", run: x}}     => tools.t => one source
tools: {t: {function: "a.py:f", user: root}} => tools.t.user => outside the sandbox
tools: {t: {function: "a:f"}}                => tools.t.function => a file and a function
tools: {t: {builtin: bash, deferred: true}}  => tools.t.deferred => only with `function`
solver: {timeout: 5}                         => solver => needs a `function`
solver: {function: "a.py:f", name: x}        => solver.name => in Rust
python: {files: [../a]}                      => python.files[0] => without `..`
python: {models: [gpt]}                      => python.models[0] => provider/model
tools: {t: {builtin: bsah}}                  => tools.t.builtin => did you mean `bash`?
tools: {t: {library: 0}}                     => tools.t.library => `latest` or a whole number
tools: {t: {library: lastest}}               => tools.t.library => did you mean `latest`?
tools: {t: {INLINE, when: a ==}}             => tools.t.when => not valid Jinja
tools: {t: {INLINE, watch: [a, "("]}}        => tools.t.watch[1] => unclosed group
tools: {t: {INLINE, deny: [""]}}             => tools.t.deny[0] => match everything
tools: {t: {INLINE, deny: [[a]]}}            => tools.t.deny[0] => expected text
tools: {t: {INLINE, deny: "rm, dd"}}         => tools.t.deny => expected a list
tools: {t: {INLINE, timeout: -1}}            => tools.t.timeout => above 0
tools: {t: {INLINE, max_output: 0}}          => tools.t.max_output => 1 or more
tools: {t: {INLINE, feedback: true}}         => tools.t.feedback => only with `builtin: run_scorer`
tools: {t: {INLINE, options: {a: 1}}}        => tools.t.options => only with a native
tools: {t: {INLINE, in: db}}                 => tools.t.in => not in `sandbox.services`
tools: {t: {native: x, timeout: 1}}          => tools.t.timeout => provider runs
tools: {t: {native: x, deny: [a]}}           => tools.t.deny => provider runs
tools: {t: {SELF, timeout: 1}}               => tools.t.timeout => belongs on the scorer
tools: {t: {SELF, scorers: []}}              => tools.t.scorers => at least one
tools: {t: {SELF, scorers: [nope]}}          => tools.t.scorers[0].name => is not in
tools: {t: {SELF, scorers: [{name: ghost}]}} => tools.t.scorers[0].name => `ghost` is not in `scorers`
tools: {t: {SELF, scorers: [{name: ok}, {name: ok}]}}  => tools.t.scorers[1].name => listed twice
tools: {t: {SELF, scorers: [{name: ok, max_calls: -1}]}} => tools.t.scorers[0].max_calls => 0 or more
tools: {t: {SELF, default_max_calls: -1}}    => tools.t.default_max_calls => 0 or more
tools: {t: {SELF}}, scorers: {s: {COMMAND, where: live, files: {a: b}}} => tools.t => `live` and has `files`
tools: {t: {INLINE, user: nobody}}           => tools.t.user => only the user `root`
scorers: {s: {COMMAND, user: root}}, sandbox: {user: me} => scorers.s.user => only the user `me`
agent: {run: x, user: me}                    => agent.user => only the user `root`
scorers: {s: {COMMAND, where: clean, sandbox: {pass_env: [A]}}} => scorers.s.sandbox.pass_env => own `sandbox`
tools: {t: {SELF, scorers: [{name: s}]}}, scorers: {s: {type: nope}}    => scorers.s.type => not a known type
tools: {t: {SELF, scorers: [{name: ok}]}}, overrides: {a: {scorers: {s: {COMMAND}}}} => tools.t.scorers[0].name => overrides.a

scorers: {}                                  => scorers => at least one
scorers: {" ": {type: exact}}                => scorers." " => blank
scorers: {a.b: {type: exact}}                => scorers."a.b" => cannot hold `.`
scorers: {s: exact}                          => scorers.s => `{type: …}`
scorers: {s: {run: x}}                       => scorers.s.type => a type is needed
scorers: {s: {type: exakt}}                  => scorers.s.type => did you mean `exact`?
scorers: {s: {type: exact, pattern: a}}      => scorers.s.pattern => goes with `type: regex`
scorers: {s: {type: regex}}                  => scorers.s.pattern => is needed
scorers: {s: {type: regex, pattern: "[a"}}   => scorers.s.pattern => not a valid regular
scorers: {s: {type: json, schema: {type: 1}}} => scorers.s.schema => not valid JSON Schema
scorers: {s: {type: custom, name: other}}    => scorers.s.name => has no scorer `other`
scorers: {s: {type: judge, model: a/b}}      => scorers.s => needs a `rubric`
scorers: {s: {type: judge, model: a/b, prompt: "{{ output }}"}} => scorers.s => needs `grades`
scorers: {s: {type: judge, model: a/b, prompt: "Is {output} right?", grades: {A: 1}}} => scorers.s.prompt => never see the answer
scorers: {s: {type: judge, model: a/b, prompt: "{{ output }}", scale: 5, pattern: "("}} => scorers.s.pattern => not a valid
scorers: {s: {type: judge, model: a/b, rubric: x, grades: {A: 1}}} => scorers.s.grades => only with `prompt`
epochs: 2, reduce: [mean, pass_at_3] => reduce => at least 3
reduce: [] => reduce => at least one
scorers: {s: {type: judge, model: b, rubric: x}} => scorers.s.model => provider/model
scorers: {s: {JUDGE, scale: [5, 1]}}         => scorers.s.scale => low to high
scorers: {s: {JUDGE, scale: 0}}              => scorers.s.scale => low to high
scorers: {s: {JUDGE, scale: [1, x]}}         => scorers.s.scale[1] => expected a number
scorers: {s: {JUDGE, scale: [1, 2, 3]}}      => scorers.s.scale => a list of 2
scorers: {s: {JUDGE, sees: action}}          => scorers.s.sees => did you mean `actions`?
scorers: {s: {JUDGE, generate: {stream: 1}}} => scorers.s.generate.stream => evalq sets
scorers: {s: {type: command}}                => scorers.s => nothing to run
scorers: {s: {COMMAND, carry: [a]}}          => scorers.s.carry => `where: clean`
scorers: {s: {COMMAND, sandbox: {}}}         => scorers.s.sandbox => `where: clean`
scorers: {s: {COMMAND, where: claen, carry: [a]}}   => scorers.s.where => did you mean `clean`?
scorers: {s: {COMMAND, where: clean, carry: [../a]}} => scorers.s.carry[0] => without `..`
scorers: {s: {COMMAND, where: clean, sandbox: {cpus: 0}}} => scorers.s.sandbox.cpus => above 0
scorers: {s: {COMMAND, where: live, in: db}} => scorers.s.in => not in `sandbox.services`
scorers: {s: {COMMAND, in: db, where: clean}}, sandbox: {image: i, services: {db: {image: i}}} => scorers.s.in => `where: live`
scorers: {s: {COMMAND, where: clean, carry: ["*.py"]}} => scorers.s.carry[0] => not expanded
sandbox: {files: {~/a: b}}                   => sandbox.files."~/a" => not expanded
sandbox: {files: {tests/: tests}}            => sandbox.files."tests/" => `{path: NAME}`
scorers: {s: {COMMAND, stdin: "{{"}}         => scorers.s.stdin => not valid Jinja
scorers: {s: {COMMAND, env: {EVALQ_INTERIM: 1}}} => scorers.s.env.EVALQ_INTERIM => sets this variable

sandbox: {image: i, build: b}                => sandbox.build => not both
sandbox: {image: ""}                         => sandbox.image => blank
sandbox: {build_timeout: 5}                  => sandbox.build_timeout => only with `build`
sandbox: {network: host}                     => sandbox.network => `none` or `public`
sandbox: {privileged: true}                  => sandbox.privileged => unknown key
sandbox: {memory: lots}                      => sandbox.memory => not a size
sandbox: {memory: 512}                       => sandbox.memory => add a unit
sandbox: {disk: -1G}                         => sandbox.disk => not a size
sandbox: {processes: 0}                      => sandbox.processes => 1 or more
sandbox: {workdir: here}                     => sandbox.workdir => absolute
sandbox: {env: {A-B: x}}                     => sandbox.env.A-B => variable's name
sandbox: {env: {A: "{{"}}                    => sandbox.env.A => not valid Jinja
sandbox: {files: {"/{{ a }}": x}}            => sandbox.files."/{{ a }}" => cannot be a template
sandbox: {files: {a: {pth: x}}}              => sandbox.files.a.pth => did you mean `path`?
sandbox: {healthcheck: {timeout: 1}}         => sandbox.healthcheck.run => is needed
sandbox: {services: {db: {image: i}}}        => sandbox => run in containers
sandbox: {image: i, services: {db: {}}}      => sandbox.services.db => needs an `image`
sandbox: {image: i, services: {a b: {image: i}}} => sandbox.services."a b" => host name
sandbox: {image: i, services: {db: {image: i, depends_on: [x]}}}  => sandbox.services.db.depends_on[0] => not in
sandbox: {image: i, services: {db: {image: i, depends_on: [db]}}} => sandbox.services.db.depends_on => waits for itself
overrides: {a: {sandbox: {workdir: x}}}      => overrides.a.sandbox.workdir => absolute
overrides: {a: {sandbox: {image: "{{"}}}     => overrides.a.sandbox.image => not valid Jinja
overrides: {a: {limits: {turns: 0}}}         => overrides.a.limits.turns => 1 or more
"#;

pub(super) const ACCEPTED: &str = r#"
tools: {t: {function: "a.py:f", deferred: true, schema: {type: object}}}, solver: {function: "b/c.py:g", timeout: 5}
name: 2024, epochs: 3, reduce: pass_at_3, limits: {time: 0.5, tokens: 1.0e6, cost: 2}, budget: {cost: 1}
model: openrouter/meta/llama:free, generate: {temperature: 0.7, stop: [a]}, params: {a: [1, 2], b: x}
$schema: eval.schema.json, dataset: [{input: "{{ data", target: 1}], group_by: row.a, submit: false
tools: {t: {library: latest}, T: {library: 2, when: true, watch: [a], deny: [b], timeout: 1, description: d}}
tools: {a: {INLINE}, b: {builtin: extra}, web_search: {native: web_search, options: {max_uses: 1}}}, submit: {message: x}
tools: {t: {schema: {}, run: "echo {{ never a template"}}, sandbox: {setup: "{%"}
tools: {t: {schema: {properties: {a: {enum: "{{ row.a }}", type: ["{{ row.b }}"]}}}, script: t.py}}
tools: {t: {schema: "{{ row.schema }}", run: true}}, monitor: {model: a/b, rubric: x, threshold: 0}
tools: {t: {SELF, scorers: [{name: s, max_calls: 0}]}}, scorers: {s: {COMMAND}, l: {COMMAND, where: live, files: {a: b}}}
scorers: {a b: {JUDGE, scale: [1, 5]}, c: {type: custom, name: extra}, j: {type: json}, r: {type: regex, pattern: a}}
scorers: {s: {COMMAND, value: json}}, require: {s.part: {min: 0}, s: {no_worse_than: 1234}, max_errored: 0}
scorers: {s: {COMMAND, value: reward}}, require: {anything: {min: 1}}
scorers: {s: {COMMAND, where: clean, carry: [a], sandbox: {image: i}, env: {N: 3}, files: {/a: {path: a/}}}}
sandbox: {build: b, build_timeout: 9, memory: 1.5GiB, disk: 2147483648, cpus: 0.5, user: 1000, network: public}
sandbox: {image: i, services: {a: {image: i, env: {x.y: 1}}, b: {build: b, depends_on: [a]}}}, tools: {t: {INLINE, in: b}}
agent: {run: x, install: y}, overrides: {7: {limits: {time: 1}, agent: {run: z}, scorers: {s: {COMMAND}}}}
tools: {t: {SELF}, u: {INLINE, user: 0}}, scorers: {s: {COMMAND, where: live, user: root}}
scorers: {s: {COMMAND, where: clean, user: me, sandbox: {image: i, workdir: .}}}, sandbox: {pass_env: [A]}
scorers: {s: {COMMAND, in: db}}, sandbox: {image: i, services: {db: {image: i, healthcheck: "true"}}}
tools: {t: {INLINE, watch: curl}, u: {SELF, scorers: [s]}}, scorers: {s: {COMMAND, where: clean, carry: src}}
user: [a, b]
user: row.follow_ups
user: {model: a/b, system: x}
"#;

pub(super) fn expand(entries: &str) -> Value {
    let words = [
        ("INLINE", "schema: {type: object}, run: x"),
        ("SELF", "builtin: run_scorer"),
        ("COMMAND", "type: command, run: x"),
        ("JUDGE", "type: judge, model: a/b, rubric: x"),
    ];
    eval_with(&words.iter().fold(entries.to_owned(), |entries, (word, meaning)| entries.replace(word, meaning)))
}

pub(super) fn lines(table: &str) -> impl Iterator<Item = &str> {
    table.lines().filter(|line| !line.is_empty())
}

#[test]
fn each_mistake_gives_one_error_at_its_key() {
    let mut wrong = Vec::new();
    for case in lines(REFUSED) {
        let [entries, key, words] = case.split(" => ").collect::<Vec<_>>()[..] else { panic!("{case}") };
        for format in FORMATS {
            let diagnostics = parse_as(format, spell(&expand(entries), format)).err().unwrap_or_default();
            let is_right = matches!(&diagnostics.0[..], [diagnostic] if diagnostic.key.as_deref() == Some(key)
                && diagnostic.message.contains(words) && diagnostic.file.is_some() && diagnostic.line.and(diagnostic.column).is_some());
            if !is_right {
                wrong.push(format!("{format:?}: {case}\n  {diagnostics}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_sound_eval_reads_the_same_in_every_format() {
    for entries in lines(ACCEPTED) {
        let [yaml, json, toml] = FORMATS.map(|format| stored(format, spell(&expand(entries), format)));
        assert!(yaml == json && json == toml, "{entries}");
        assert_eq!(stored(Format::Json, json.to_string()), json);
        assert!(!json.to_string().contains("null"), "{json}");
    }
}

#[test]
fn other_spellings_are_stored_as_the_usual_one() {
    for (other, usual) in [
        ("dataset: [a.csv, b.csv]", "dataset: {path: [a.csv, b.csv]}"),
        ("dataset: {glob: a, sample: {seed: 2, n: 5}}", "dataset: {path: a, sample: 5, seed: 2}"),
        ("fewshot: {path: a, n: 2}, shuffle: {seed: 3}", "fewshot: {dataset: a, count: 2}, shuffle: 3"),
        ("group_by: topic, cluster_by: metadata.page", "group_by: row.topic, cluster_by: row.metadata.page"),
        ("group_by: target, choices: options", "group_by: target, choices: row.options"),
        ("scorers: {s: {JUDGE, scale: {max: 5, min: 1}}}", "scorers: {s: {JUDGE, scale: [1, 5]}}"),
    ] {
        let [other, usual] = [other, usual].map(|entries| stored(Format::Json, expand(entries).to_string()));
        assert_eq!(other, usual);
    }
}

#[test]
fn every_error_is_reported_at_once_in_the_order_of_the_file() {
    let text =
        "epochs: 0\ntools:\n  a b: {run: x, descripton: é, timeout: x}\nscorers:\n  s: {type: judge, model: m}\n";
    let diagnostics = parse_as(Format::Yaml, text).unwrap_err().0;
    let places: Vec<_> =
        diagnostics.iter().map(|f| (f.line.unwrap(), f.column.unwrap(), f.key.as_deref().unwrap())).collect();
    let expected = [
        (1, 1, "epochs"),
        (1, 1, "model"),
        (3, 3, "tools.\"a b\""),
        (3, 3, "tools.\"a b\""),
        (3, 17, "tools.\"a b\".descripton"),
        (3, 32, "tools.\"a b\".timeout"),
        (5, 3, "scorers.s"),
        (5, 20, "scorers.s.model"),
    ];
    assert_eq!(places, expected);
}

#[test]
fn flags_apply_before_the_checks() {
    let parse_with = |model: Option<&str>, epochs| {
        let flags = Flags { model: model.map(String::from), epochs, agent: None };
        let text = b"reduce: pass_at_2\nscorers: {ok: {type: exact}}";
        parse("dir/maths.yml", text, Format::Yaml, &flags, &Extensions::default())
    };
    let eval = parse_with(Some("a/b"), Some(2)).unwrap().eval;
    assert_eq!((eval.name.as_str(), eval.model.as_deref(), eval.epochs), ("maths", Some("a/b"), 2));
    let keys =
        |diagnostics: Diagnostics| diagnostics.0.into_iter().flat_map(|diagnostic| diagnostic.key).collect::<Vec<_>>();
    assert_eq!(keys(parse_with(None, None).unwrap_err()), ["model", "reduce"]);
    assert_eq!(keys(parse_with(Some("b"), Some(0)).unwrap_err()), ["--model", "--epochs"]);
    assert!(parse_as(Format::Yaml, "agent: {run: x}\nscorers: {ok: {type: exact}}").is_ok());
}

#[test]
fn a_library_holds_inline_and_native_tools() {
    for format in FORMATS {
        let read = |yaml| parse_library("l", spell(&value_of(yaml), format).as_bytes(), format);
        assert_eq!(read("{a: {schema: {}, script: a.py, in: db}, w: {native: web_search}}").unwrap().len(), 2);
        for (yaml, words) in [
            ("{a: {builtin: bash}}", "a.builtin: the library holds only"),
            ("{a: {library: 1}}", "a.library: the library holds only"),
            ("{a: {schema: {}, run: x}, A: {schema: {}, run: x}}", "only by case"),
            ("{a: {schema: {}, run: x, description: '{{'}}", "not valid Jinja"),
            ("{submit: {schema: {}, run: x}}", "adds the `submit` tool"),
        ] {
            assert!(read(yaml).unwrap_err().to_string().contains(words), "{yaml}");
        }
        assert!(read("{}").is_err());
    }
}

#[test]
fn sizes_read_as_in_docker() {
    for (text, bytes) in
        [("512m", 512 << 20), ("2G", 2 << 30), ("1.5GiB", 3 << 29), ("4 Gi", 4 << 30), ("1kb", 1024), ("7", 7)]
    {
        assert_eq!(text.parse(), Ok(Size(bytes)));
    }
    for text in ["", "G", "inf", "nan", "1e99t", "2x", "2gé"] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
}

fn eval_of(entries: &str) -> Eval {
    parse_as(Format::Json, expand(entries).to_string()).unwrap().eval
}

#[test]
fn an_eval_lists_its_models_once() {
    let eval = eval_of(
        "user: {model: u/u, system: x}, monitor: {model: m/m, rubric: x, threshold: 1}, tools: {t: {INLINE}}, \
         scorers: {s: {JUDGE}}, overrides: {a: {scorers: {s: {type: judge, model: j/j, rubric: x}}}}",
    );
    assert_eq!(eval.clone().compile(&Default::default()).models(), ["a/b", "u/u", "m/m", "j/j"]);
}

#[test]
fn a_dry_run_renders_what_the_samples_trial_would() {
    let eval = eval_of(
        "system: plain, sandbox: {image: '{{ row.a }}'}, overrides: {x: {sandbox: {env: {A: '{{ row.b }}'}}}}, \
         tools: {t: {run: x, when: row.hard, schema: {type: '{{ row.a }}'}}}, scorers: {s: {COMMAND, stdin: '{{ row.c }}'}}",
    );
    let failures = |id, row: Value| {
        let (templates, context) =
            (crate::template::Templates::default(), crate::template::Context::new(&json!({"row": row})));
        let failed =
            eval.uses(id).templates.into_iter().filter(|found| found.dry_run(&templates, &context, true).is_err());
        failed.map(|found| found.path.join(".")).collect::<Vec<_>>()
    };
    assert_eq!(failures("1", json!({})), ["tools.t.when", "sandbox.image", "scorers.s.stdin"]);
    assert_eq!(failures("1", json!({"hard": true, "a": "objekt", "c": 1})), ["tools.t.schema"]);
    assert_eq!(failures("x", json!({"hard": false, "c": 1})), ["overrides.x.sandbox.env.A"]);
}

#[test]
fn offered_scorers_inherit_the_entrys_defaults() {
    let eval = eval_of(
        "scorers: {a: {type: exact}, b: {type: regex, pattern: '(x)'}, c: {type: regex, pattern: '(?:x)'}}, \
         tools: {all: {SELF}, bash: {builtin: bash}, \
         some: {SELF, default_max_calls: 3, feedback: true, scorers: [{name: a, max_calls: 0, feedback: false}, {name: b}]}}",
    );
    let offered = |key: &str| {
        let offered = evalq_core::plan::ScorerOffer::of(&eval.tools[key])
            .map(|offer| offer.among(&eval.scorers))
            .unwrap_or_default()
            .into_iter();
        offered.map(|offered| (offered.max_calls, offered.feedback)).collect::<Vec<_>>()
    };
    assert_eq!(offered("all"), [(None, Some(false)); 3]);
    assert_eq!(offered("some"), [(Some(0), Some(false)), (Some(3), Some(true))]);
    assert_eq!(offered("bash"), []);
    assert_eq!(eval.scorers.values().map(ScorerSpec::needs_target).collect::<Vec<_>>(), [true, true, false]);
}
