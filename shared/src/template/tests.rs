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
    assert!(render("{{ row.list[row.nope] }}").unwrap_err().is_undefined());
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
    assert!(error.is_undefined() && error.to_string().starts_with("`row.hard` is undefined; choose from `question`"));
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
fn an_expression_may_wear_braces() {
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
fn work_and_output_are_bounded() {
    for template in [
        "{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}",
        "{{ (['x' * 999999] * 200) | tojson }}",
        "{{ 'a\\nb' | indent(99999999) }}",
        "{{ (['x' * 999999] * 200) | join }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ] {
        assert!(render(template).is_err(), "{template}");
    }
}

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
    assert!(render("{% set n = namespace(x=1) %}").is_err());
    for open in ["(", "[", "{1:"] {
        assert!(render(&format!("{{{{ {} }}}}", open.repeat(250))).is_err());
    }
}
