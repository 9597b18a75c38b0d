//! What a model or a dataset wrote, as Markdown with maths. HTML in it stays text, nothing is loaded for it, and the
//! result passes through a sanitiser. The text as it was written is always on the page too, a key away.

use std::sync::LazyLock;

use ammonia::{Builder, UrlRelative};
use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use pulldown_latex::config::DisplayMode;
use pulldown_latex::{RenderConfig, Storage, push_mathml};

use super::words::visible;

const LONGEST_TEXT: usize = 64 << 10;
const LONGEST_FORMULA: usize = 2000;
/// The converter recurses at each of `\hat\hat\hat…`, and the longest formula would overflow an ordinary stack.
const STACK_FOR_MATHS: usize = 128 << 20;
/// Of lists and quotations, and of a formula's braces.
const DEEPEST: usize = 24;
/// With these a short formula could expand to a vast one, or hide a part of itself.
const REFUSED_COMMANDS: [&str; 6] = ["def", r"\let", "command", "futurelet", "phantom", "char"];

static SANITISER: LazyLock<Builder> = LazyLock::new(|| {
    let text = "p br hr em strong del code pre blockquote ul ol li h1 h2 h3 h4 h5 h6 table thead tbody tr th td a";
    let maths = "math mi mn mo mtext mspace mrow mfrac msqrt mroot msub msup msubsup munder mover munderover \
                 mtable mtr mtd mstyle mmultiscripts mprescripts";
    let layout = "display displaystyle scriptlevel mathvariant stretchy symmetric minsize maxsize largeop movablelimits \
                  linethickness accent accentunder";
    let mut sanitiser = Builder::empty();
    sanitiser
        .tags(text.split(' ').chain(maths.split(' ')).collect())
        .generic_attributes(layout.split(' ').collect())
        .tag_attributes([("a", ["href"].into()), ("ol", ["start"].into()), ("mspace", ["width"].into())].into())
        .allowed_classes([("mtable", ["menv-alignlike", "menv-cells-left"].into()), ("mrow", ["boxed"].into())].into())
        .url_schemes(["http", "https"].into())
        .url_relative(UrlRelative::Deny);
    sanitiser
});

/// Both forms of a text, or only the raw one where rendering would add nothing.
pub fn prose(text: &str) -> Markup {
    let text = visible(text);
    html! {
        @match rendered(&text) {
            Some(safe) => { .markdown { (PreEscaped(safe)) } .prose.raw { (text) } },
            None => .prose { (text) },
        }
    }
}

fn rendered(text: &str) -> Option<String> {
    let text = with_dollars(Some(text).filter(|text| text.len() <= LONGEST_TEXT)?);
    if !text.contains('$') {
        return as_html(&text);
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_FOR_MATHS);
        thread.spawn_scoped(scope, || as_html(&text)).ok()?.join().ok()?
    })
}

fn as_html(text: &str) -> Option<String> {
    let (mut events, mut depth, mut is_plain) = (Vec::new(), 0, true);
    let parser = Parser::new_ext(text, Options::ENABLE_MATH | Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH);
    // Markdown takes `[Answer]: 42` for a link's definition, and leaves it out.
    if parser.reference_definitions().iter().next().is_some() {
        return None;
    }
    for (event, range) in parser.into_offset_iter() {
        // The stars of `2*3*4` and `(a)**2 + b**2` are arithmetic.
        let is_in_term = text[..range.start].ends_with(|last: char| last.is_ascii_alphanumeric() || last == ')');
        depth = (depth + usize::from(matches!(event, Event::Start(_)))) - usize::from(matches!(event, Event::End(_)));
        if depth > DEEPEST {
            return None;
        }
        let event = match event {
            Event::Start(Tag::Emphasis) | Event::End(TagEnd::Emphasis) if is_in_term => Event::Text("*".into()),
            Event::Start(Tag::Strong) | Event::End(TagEnd::Strong) if is_in_term => Event::Text("**".into()),
            Event::Start(Tag::HtmlBlock) => Event::Start(Tag::Paragraph),
            Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::Paragraph),
            Event::Html(source) | Event::InlineHtml(source) => Event::Text(source),
            Event::SoftBreak => Event::Text("\n".into()),
            Event::Start(Tag::Image { link_type, dest_url, title, id }) => {
                Event::Start(Tag::Link { link_type, dest_url, title, id })
            }
            Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
            Event::InlineMath(source) => formula(&source, DisplayMode::Inline),
            Event::DisplayMath(source) => formula(&source, DisplayMode::Block),
            other => other,
        };
        is_plain &= matches!(event, Event::Text(_) | Event::Start(Tag::Paragraph) | Event::End(TagEnd::Paragraph));
        events.push(event);
    }
    (!is_plain).then(|| {
        let mut unchecked = String::new();
        pulldown_cmark::html::push_html(&mut unchecked, events.into_iter());
        // An entity such as `&#x202e;` has become its character by now.
        visible(&SANITISER.clean(&unchecked).to_string())
    })
}

/// One that cannot be read is shown as code.
fn formula(source: &str, display_mode: DisplayMode) -> Event<'static> {
    let mut depths = source.chars().scan(0_usize, |depth, character| {
        *depth = (*depth + usize::from(character == '{')).saturating_sub(usize::from(character == '}'));
        Some(*depth)
    });
    let is_allowed = source.len() <= LONGEST_FORMULA
        && depths.all(|depth| depth <= DEEPEST)
        && !REFUSED_COMMANDS.iter().any(|command| source.contains(command));
    let convert = || {
        // The converter has no `\boxed`, which most answers to maths are in. So that group is marked and found again.
        let marked = source.replace(r"\boxed{", r"{\text{boxed}");
        let (storage, mut mathml) = (Storage::new(), String::new());
        let events = pulldown_latex::Parser::new(&marked, &storage).collect::<Result<Vec<_>, _>>().ok()?;
        let events = events.into_iter().map(Ok::<_, std::convert::Infallible>);
        push_mathml(&mut mathml, events, RenderConfig { display_mode, ..RenderConfig::default() }).ok()?;
        Some(mathml.replace("<mrow><mtext>boxed</mtext>", r#"<mrow class="boxed">"#))
    };
    match is_allowed.then(|| std::panic::catch_unwind(convert).ok()?).flatten() {
        Some(mathml) => Event::InlineHtml(mathml.into()),
        None => Event::Code(source.to_owned().into()),
    }
}

/// Models also write `\(x\)` and `\[x\]`, which Markdown would take for escaped brackets. Code is left alone.
fn with_dollars(text: &str) -> String {
    let is_code = |event: &Event| matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_)));
    let code = Parser::new(text).into_offset_iter().filter(|(event, _)| is_code(event)).map(|(_, range)| range);
    let (mut changed, mut done) = (String::new(), 0);
    for range in code.chain(std::iter::once(text.len()..text.len())) {
        let mut prose = text[done..range.start].to_owned();
        for (open, close, dollars) in [(r"\[", r"\]", "$$"), (r"\(", r"\)", "$")] {
            let mut parts = prose.split(open);
            let first = parts.next().unwrap_or_default().to_owned();
            prose = parts.fold(first, |joined, part| match part.split_once(close) {
                // On one line, or a line of the formula could pass for a heading or a list.
                Some((inner, rest)) => joined + dollars + &inner.trim().replace('\n', " ") + dollars + rest,
                None => joined + open + part,
            });
        }
        changed += &(prose + &text[range.clone()]);
        done = range.end;
    }
    changed
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn markdown_and_both_kinds_of_maths_are_rendered() {
        let page = rendered("**So** \\( x^2 \\), $\\frac12$ and `\\(code\\)`:\n\\[\n\\boxed{a < b}\n\\]").unwrap();
        for part in ["<strong>So</strong>", "<msup>", "<mfrac>", r"<code>\(code\)</code>", r#"display="block""#, "&lt;"]
        {
            assert!(page.contains(part), "{part} is not in {page}");
        }
        assert!(page.contains(r#"<mrow class="boxed"><mi>a"#), "{page}");
        assert_eq!(rendered("It costs $5 and $10.\n\n<think>Plain</think>"), None);
        assert!(rendered(r"$\nonsense{x}$").unwrap().contains(r"<code>\nonsense{x}</code>"));
        assert_eq!(rendered(&">".repeat(10_000)), None);
        for link in [r"\hat", r"\not", r"\frac1", r"x^\bar", r"\left(", r"\sqrt["] {
            rendered(&format!("${}x$", link.repeat((LONGEST_FORMULA - 1) / link.len()))).unwrap();
        }
    }

    #[test]
    fn no_part_of_an_answer_is_taken_for_markup() {
        let page = rendered("*So* 2*3*4 = 24, and x**2 + y**2 is **even**").unwrap();
        assert!(page.contains("<em>So</em> 2*3*4 = 24, and x**2 + y**2 is <strong>even</strong>"), "{page}");
        assert_eq!(rendered("**So**\n\n[Answer]: 42"), None);
    }

    #[test]
    fn an_entity_brings_in_no_hidden_character() {
        let page = rendered(r"**a** &#x202e;b&#xe0041;&#x200b; $\text{&#x2066;}$").unwrap();
        assert!(page.is_ascii() && page.contains(r"\u{202e}b\u{e0041}"), "{page}");
    }

    #[test]
    fn nothing_is_loaded_and_no_script_is_linked() {
        let page = rendered("![x](http://a.test/i.png) [y](javascript:alert(1)) [z](/v1/runs) <b>w</b>").unwrap();
        assert_eq!((page.matches("href").count(), page.contains("<img"), page.contains("&lt;b&gt;")), (1, false, true));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_text_becomes_markup_of_its_own(
            text in r#"(\$|\$\$|\\\(|\\\)|\\text\{|\\operatorname\{|\\color\{red\}|\}|`|\*|\n|> |é|</math>|<script>|<img src=x>|<p style="a">){1,14}"#,
        ) {
            let page = prose(&text).into_string();
            prop_assert!(["<script", "<img", "<p style", " style=\"color"].iter().all(|tag| !page.contains(tag)), "{page}");
        }
    }
}
