use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::*;

fn context() -> Context {
    let row = json!({"question": "Q", "answer": "so #### 18 ", "n": 3, "list": ["a", "b"], "null": null,
        "data": "{{ 7*7 }}", "html": "<a href='x'>"});
    Context::new(&json!({"row": row, "output": " Hi There\n"}))
}

fn render(template: &str) -> Result<String, TemplateError> {
    Templates::default().render(template, &context())
}

#[test]
fn what_jinja_users_type_works() {
    for (template, text) in [
        ("{{ row.answer | split('####') | last | trim }}", "18"),
        ("{{ row.answer.split('####')[-1].strip() }}", "18"),
        ("{{ output.strip().lower() }}\n", "hi there\n"),
        ("{{ row.html }} {{ [row.html] | tojson }}", r#"<a href='x'> ["<a href='x'>"]"#),
        ("{{ row.list | tojson(indent=1) }}", "[\n \"a\",\n \"b\"\n]"),
        ("{{ row.nope | default('d') }}{{ row.get('nope', 1) }}{% if row.nope is defined %}!{% endif %}", "d1"),
        ("[{{ row.null }}{{ 'x' if false }}]", "[]"),
        ("{% raw %}{{ it's }}{% endraw %}{# it's #}", "{{ it's }}"),
        ("echo ${#list}", "echo ${#list}"),
        ("{{ row.list | join(', ') }} {{ 'a\\nb' | indent(width=1) }}", "a, b a\n b"),
        ("{{ row.data }}", "{{ 7*7 }}"),
        ("[{{ row.null | trim }}{{ row.null | string }}{{ row.null ~ row['null'] }}]{{ ' 12 ' | int }}", "[]12"),
        ("é{{ (['é'] * 2 + row.list)[1:] | join }}{{ -row.n * 2 + row.n }}", "ééab-3"),
        (
            "{% set a, b = 1, [2] * 2 %}{% set c = (a, b) %}{{ c[1] }}{{ {'a':[1]}.a }}{{ 1 is in [1] }}",
            "[2, 2][1]True",
        ),
        ("{% for k, (v,) in {'k': (1,)}.items() if k in['k'] %}{{ k }}{{ v }}{% endfor %}", "k1"),
        ("{% macro m(a=[1]) %}{{ a + caller() | list }}{% endmacro %}{% call m([2]) %}x{% endcall %}", "[2, 'x']"),
        ("{{ [row.nope, 1] | select('defined') | list }} {{ '{:.1f}'.format(0.25 * 2) }}", "[1] 0.5"),
        ("{{ row.list | map('upper') | batch(1) | list }} {{ dict(a=1) }}", "[['A'], ['B']] {'a': 1}"),
    ] {
        assert_eq!(render(template).as_deref(), Ok(text), "{template}");
    }
}

#[test]
fn an_undefined_name_is_an_error_wherever_it_stands() {
    let filters = "abs attr('a') batch(1) bool capitalize chain([]) count dictsort e first float format groupby('a') \
        indent int items join last length lines list lower map('int') max min pprint reject rejectattr('a') \
        replace('a','b') reverse round safe select selectattr('a') slice(1) sort split string sum title tojson trim \
        unique upper zip([])";
    let uses = ["X", "X.a", "X == 1", "not X", "X ~ 'a'", "X + 1", "'a' in X", "[X]", "{'a': X}", "X is none", "X[0]"];
    let more = ["X.strip()", "X or 1", "1 if X else 2", "[X] | join", "'%s' | format(X)", "X[1:]"];
    let filtered = filters.split_whitespace().map(|filter| format!("X | {filter}"));
    let mut passed = Vec::new();
    for expression in uses.into_iter().chain(more).map(String::from).chain(filtered) {
        let expression = expression.replace('X', "row.nope");
        let rendered = render(&format!("{{{{ {expression} }}}}"));
        let is_named = rendered.is_err_and(|error| error.undefined_name() == Some("row.nope"));
        if !is_named || Templates::default().holds(&expression, &context()).is_ok() {
            passed.push(expression);
        }
    }
    assert_eq!(passed, [""; 0]);
    assert!(render("{{ row.list[row.nope] }}").unwrap_err().undefined_name().is_some());
    for template in ["{% if row.nope %}{% endif %}", "{% for x in row.nope %}{% endfor %}", "{{ row.nope | split }}"] {
        assert_eq!(render(template).unwrap_err().undefined_name(), Some("row.nope"), "{template}");
    }
}

#[test]
fn an_undefined_name_gets_a_suggestion() {
    let message = |template| render(template).unwrap_err().to_string();
    assert_eq!(message("{{ row.questoin }}"), "`row.questoin` is undefined; did you mean `question`?");
    assert_eq!(message("{{ question }}"), "`question` is undefined; did you mean `row.question`?");
    assert!(message("{{ row['questoin'] }}").ends_with("did you mean `question`?"));
    let error = Templates::default().holds("row.hard", &context()).unwrap_err();
    assert!(error.to_string().starts_with("`row.hard` is undefined; choose from `question`"));
}

#[test]
fn a_sole_expression_keeps_a_list_or_a_map() {
    let value = json!({"enum": "{{ row.list }}", "title": "{{ row.n }}", "maximum": "{{ row.n }}", "{{ row.question }}":
        ["{{ {'a': {'b': row.data}} }}", "{{ row.n }}{{ row.n }}", "{{ row.question }}\n", 1]});
    let rendered =
        json!({"enum": ["a", "b"], "title": "3", "maximum": 3, "Q": [{"a": {"b": "{{ 7*7 }}"}}, "33", "Q\n", 1]});
    assert_eq!(Templates::default().render_value(&value, &context()), Ok(rendered));
    assert!(Templates::default().render_value(&json!({"Q": 1, "{{ row.question }}": 2}), &context()).is_err());
}

#[test]
fn an_expression_may_have_braces() {
    let templates = Templates::default();
    assert_eq!(templates.holds("{{ row.n > 2 }}", &context()), Ok(true));
    assert_eq!(templates.holds("False", &context()), Ok(false));
    assert_eq!(templates.evaluate("row.list[1:]", &context()), Ok(json!(["b"])));
    assert!(Templates::check_expression("1) + (2").is_err());
}

#[test]
fn no_template_reads_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = render(&format!("{{% include {:?} %}}", file.path())).unwrap_err();
    assert!(error.to_string().contains("cannot include"), "{error}");
}

#[test]
fn text_is_never_taken_for_a_number_or_a_boolean() {
    let row = json!({"level": "2", "Is hard": "FALSE", "meta": {"size": "N/A"}, "n": 3, "answer": "No"});
    let context = Context::new(&json!({"row": row, "params": {"least": 3}}));
    let render = |condition| Templates::default().render(&format!("{{% if {condition} %}}yes{{% endif %}}"), &context);
    for (condition, advice) in [
        ("row.level >= 3", "`row.level | float`"),
        ("1 < row.get('level') < 9", "`row.level | float`"),
        ("row.level not in [-1, 2]", "`row.level | float`"),
        ("(params.least > (row.level))", "`row.level | float`"),
        ("row.meta.size > 0.5", "`row.meta.size | float`"),
        ("row.n and not row['Is hard']", r#"`row["Is hard"] | lower != 'false'`"#),
        ("row['Is hard'] == false", "lower == 'false'`"),
    ] {
        let error = render(condition).expect_err(condition);
        assert!(
            !error.may_be_due_to_the_reply("output") && error.to_string().ends_with(advice),
            "{condition}: {error}"
        );
    }
    for condition in
        ["row.level | int < row.n", "row.level == '2'", "row.meta.size != 1", "row.get('a', 1) + row.n > 3"]
    {
        assert_eq!(render(condition).as_deref(), Ok("yes"), "{condition}");
    }
    let shown_if_present = Templates::default().render("{{ row.answer if row.answer else '-' }}", &context);
    assert_eq!(shown_if_present.as_deref(), Ok("No"));
}

#[test]
fn an_unknown_filter_test_or_function_is_named() {
    assert_eq!(Templates::check("{{ output | trimm }}").unwrap_err().to_string(), "there is no filter `trimm`");
    assert_eq!(Templates::check_expression("1 if a is nul").unwrap_err().to_string(), "there is no test `nul`");
    assert_eq!(render("{{ len(output) }}").unwrap_err().to_string().split(';').next(), Some("len is unknown"));
}

/// Unchecked, most of these would take hundreds of gigabytes.
#[test]
fn work_and_memory_are_bounded() {
    let many = "s, ".repeat(200);
    let doubled =
        |step: &str| format!("{{% set a = [s] %}}{}{{{{ a ~ '' }}}}", format!("{{% set a = {step} %}}").repeat(40));
    let templates = [
        "{% for a in range(9999) %}{{ s }}{% endfor %}",
        "{{ 'a\\nb' | indent(999999999) }}",
        "{{ ([s] * 99999) ~ '' }}",
        "{{ (99999 * (s,)) in 'x' }}",
        "{{ ([none] * 99999) | map('default', s, true) | string }}",
        "{{ [1] | batch(99999, s) | upper }}",
        "{{ [] | slice(99999, s) | upper }}",
        "{{ ([1] * 99999) | join(s) }}",
        "{{ ('-' * 60).join(s * 9) }}",
        "{{ ('%(a)s' * 99999) | format({'a': s}) }}",
        "{{ ('{0}' * 99999).format(s) }}",
        "{{ '{:999999999999}'.format(1) }}",
        "{{ s.split('x') | length }}",
        "{{ [s] | map('split', 'x') | length }}",
        "{{ [s] * 9 * 9999 ~ '' }}",
        "{{ s.strip('y' * 99999 ~ 'x') }}",
        "{{ s | trim('y' * 99999 ~ 'x') }}",
    ];
    let made = [format!("{{{{ [{many}] | length }}}}"), format!("{{% set a = {many} %}}")];
    let steps = ["[a, a]", "a, a", "{1: a, 2: a}", "a + a", "a | chain(a)", "[1] | zip([a], [a])", "dict(a=a, b=a)"];
    for template in templates.map(String::from).into_iter().chain(made).chain(steps.map(doubled)) {
        let error = render(&format!("{{% set s = 'x' * 4000000 %}}{template}")).map(drop).expect_err(&template);
        assert!(error.to_string().contains("128 MiB"), "{template}: {error}");
    }
    // The compiler works out constant expressions, with no fuel.
    assert!(Templates::check(&format!("{{{{ (['{}'] * 99999999) ~ '' }}}}", "x".repeat(9999))).is_ok());
    assert!(Templates::check(&"{{ 1 }}".repeat(50_000)).unwrap_err().to_string().contains("at most"));
    assert!(render("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}").is_err());
}

/// Each step here is cheap in fuel, and reads megabytes.
#[test]
fn time_is_bounded_and_never_blamed_on_the_reply() {
    for work in [
        "{% for a in range(99999) %}{% if s == t %}{% endif %}{% endfor %}",
        "{% for a in range(99999) if s[19999999] == output %}{% endfor %}",
        "{% macro m() %}{{ s is eq t }}{% endmacro %}{% for a in range(99999) %}{% do m() %}{% endfor %}",
    ] {
        let template = format!("{{% set s, t = output * 2000000, output * 2000000 %}}{work}");
        let error = render(&template).map(drop).expect_err(work);
        assert!(error.to_string().contains("processor time") && !error.may_be_due_to_the_reply(&template), "{work}");
    }
}

#[test]
fn a_broken_tag_is_a_syntax_error_whatever_follows_it() {
    for tag in
        ["{{ row.n }", "{{ f(row.n }}", "{{ a + }}", "{% if a is %}", "{{ a | }}", "{{ 'a }}", "{# a", "{% raw %}{{"]
    {
        let error = Templates::check(&format!("{{{{ 1 }}}}{tag}{}", " This is prose?".repeat(500))).unwrap_err();
        assert!(error.to_string().starts_with("not valid Jinja"), "{tag}: {error}");
    }
    for expression in ["", "1, 2", "a b"] {
        assert!(Templates::check_expression(expression).is_err(), "{expression}");
    }
}

fn expressions() -> impl Strategy<Value = String> {
    let atoms =
        r#"row.n row['n'] row.get('n',1) row.list row.list.0 row.question 2 -3 1.5 1e1 0x1F 1_0 true 'a' "}}" '\'%}'"#;
    let forms = "A+B;A - B;A*B;A // B;A % B;A/B;A**2;-A;A~B;A==B;A < B;A in B;A not in B;A and B;A or B;not A;(A);[A];\
        [A, B];(A,B);{'k':A,1:B} ;A if B else A;(A)if(B);A|length;A | default(B);A is number;A is not eq B;A is in B;\
        A is eq(B);A[:B];dict(k=A, j=B);range(*[A, B])|list";
    select(Vec::from_iter(atoms.split(' ').map(String::from))).prop_recursive(4, 16, 2, move |part| {
        let forms = select(Vec::from_iter(forms.split(';')));
        (forms, part.clone(), part)
            .prop_map(|(form, a, b)| form.split('A').map(|piece| piece.replace('B', &b)).collect::<Vec<_>>().join(&a))
    })
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn guards_change_no_result(expression in expressions(), tag in select(&TAGS[..])) {
        let template = tag.replace('X', &expression);
        match (render(&template), JINJA.render_str(&template, context().names)) {
            (Err(error), _) if error.to_string().contains("is the text") => {}
            (_, Err(error)) if error.kind() == minijinja::ErrorKind::SyntaxError => {}
            (guarded, unguarded) => prop_assert_eq!(guarded.ok(), unguarded.ok(), "{}", template),
        }
    }
}

const TAGS: [&str; 8] = [
    "{ {{- X -}} }{# {{ X }} #}{%- raw %}{{ X }}{% endraw -%} ",
    " {%- if X -%} a {% elif X %}b{%+ else %}c{% endif %}",
    "{% for a, b in [(1, X)] if X %}{{ b }}{% endfor %}",
    "{% for a in X recursive %}{{ a }}{% endfor %}",
    "{% set a, b = X, 1 %}{% set c = a, b %}{% set d | trim %} {{ c }}{% endset %}{{ d }}",
    "{% with a = X, (b, c) = (X, 2) %}{{ a }}{{ b }}{% endwith %}",
    "{% macro m(a, b=X) %}{{ caller(a, b) }}{% endmacro %}{% call(c, d) m(X, b=1) %}{{ c }}{{ d }}{% endcall %}",
    "{% filter upper | replace('a', X) %}{{ X }}{% endfilter %}",
];

#[test]
fn no_chain_overflows_the_stack() {
    for (start, link, end) in [
        ("{{ ", "-", "1 }}"),
        ("{{ ", "not ", "1 }}"),
        ("{{ 1", "+1", " }}"),
        ("{{ output", "|trim", " }}"),
        ("{{ output", "[0]", " }}"),
        ("{{ 1", " if 1 else 1", " }}"),
        ("{% set a = 1 %}", "{% set a = [a] %}", ""),
        ("{% if 0 %}", "{% elif 0 %}", "{% endif %}"),
    ] {
        let chain = |links: usize| render(&format!("{start}{}{end}", link.repeat(links)));
        assert!(chain(100).is_ok(), "{link}");
        assert!(chain(250).err().is_none_or(|error| error.to_string().contains("at most")), "{link}");
        assert!(chain(100_000).unwrap_err().to_string().contains("at most"), "{link}");
    }
    let wrap = format!("{{% set a = {}a{} %}}", "[".repeat(30), "]".repeat(30)).repeat(28);
    assert!(render(&format!("{{% macro m(a) %}}{wrap}{{{{ m(a) }}}}{{% endmacro %}}{{{{ m(1) }}}}")).is_err());
    let deep = format!("{{% for a in [1] recursive %}}{wrap}{{% set b = a ~ '' %}}{{{{ loop([a]) }}}}{{% endfor %}}");
    assert!(render(&deep).unwrap_err().to_string().contains("128 MiB"));
    assert!(render("{% set n = namespace(x=1) %}").is_err());
    for open in ["(", "[", "{1:"] {
        assert!(render(&format!("{{{{ {} }}}}", open.repeat(250))).is_err());
    }
}

#[test]
fn the_reply_is_blamed_only_by_a_tag_that_reads_nothing_else() {
    let context = Context::new(&json!({"output": "one", "row": {"n": "N/A", "tests": [{"input": 1}]}}));
    for (template, is_blamed) in [
        ("{{ row.n }} {{ output.split()[1] }} {{ row.n }}", true),
        ("{% if output | int > 1 %}{{ row.n }}{% endif %}", true),
        ("{{ output }}{% for test in row.tests %}{{ test.inptu }}{% endfor %}", false),
        ("{{ output }} {{ row.n | int }}", false),
        ("{{ output ~ row.n | int }}", false),
        ("Is the output {{ (row.n | split('#'))[1] }}?", false),
    ] {
        let error = Templates::default().render(template, &context).unwrap_err();
        assert_eq!(error.is_due_to_the_reply(template), is_blamed, "{template}");
    }
}
