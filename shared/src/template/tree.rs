//! One walk over a template's syntax tree. It refuses what could only fail in a trial. And since the engine has no
//! hooks for literals and operators, it puts filters of ours beside those that `fuel` and `cells` must see.

use std::collections::HashSet;

use minijinja::machinery::ast::{BinOpKind, CallArg, CompareOpKind, Expr, Macro, Stmt, UnaryOpKind};
use minijinja::machinery::{parse, parse_expr};
use minijinja::tests::{is_filter, is_test};
use minijinja::value::ValueKind;
use serde_json::json;

use super::dialect::{COMPARED, JINJA, MADE, PRINTED, TESTED, syntax};
use super::{Code, TemplateError};
use crate::faults::excerpt;

/// The code to compile in place of `code`.
pub(super) fn guarded(code: &str, kind: Code) -> Result<String, TemplateError> {
    let mut walk = Walk { code, ..Walk::default() };
    let walked = match kind {
        Code::Template => parse(code, "", syntax()).map(|template| walk.statement(&template)),
        Code::Expression => parse_expr(code).map(|expression| walk.expression(&expression)),
        Code::Condition => parse_expr(code).map(|condition| walk.condition(&condition)),
    };
    walked.map_err(|error| TemplateError::of_syntax(&error, code))?;
    if let Some(refusal) = walk.refusal {
        return Err(TemplateError::new(refusal));
    }
    // In `{% if row.hint %}{{ row.hint }}{% endif %}` the test is only whether there is one.
    let flags = walk.tested.iter().filter(|(_, name)| !walk.read.contains(name));
    let mut insertions: Vec<_> = flags.map(|(end, name)| (*end, format!("|{TESTED}({})", json!(name)))).collect();
    insertions.append(&mut walk.insertions);
    // Stable, so that of two that end together the inner one comes first.
    insertions.sort_by_key(|(at, _)| *at);
    let (mut guarded, mut copied) = (String::with_capacity(code.len()), 0);
    for (at, text) in &insertions {
        guarded.extend([&code[copied..*at], text]);
        copied = *at;
    }
    Ok(guarded + &code[copied..])
}

#[derive(Default)]
struct Walk<'a> {
    code: &'a str,
    insertions: Vec<(usize, String)>,
    /// The cells that are a condition by themselves, each with its end, and those that are used in any other way.
    tested: Vec<(usize, String)>,
    read: HashSet<String>,
    refusal: Option<String>,
}

impl Walk<'_> {
    /// Leaves out the names that a statement assigns to, which may look like a tuple.
    fn statement(&mut self, statement: &Stmt<'_>) {
        match statement {
            Stmt::Template(template) => self.parts([], &template.children),
            Stmt::EmitExpr(emit) => self.expression(&emit.expr),
            Stmt::ForLoop(each) => {
                each.filter_expr.iter().for_each(|condition| self.condition(condition));
                self.parts([&each.iter], each.body.iter().chain(&each.else_body));
            }
            Stmt::IfCond(branch) => {
                self.condition(&branch.expr);
                self.parts([], branch.true_body.iter().chain(&branch.false_body));
            }
            Stmt::WithBlock(with) => self.parts(with.assignments.iter().map(|(_, value)| value), &with.body),
            Stmt::Set(set) => match &set.expr {
                // In `{% set pair = a, b %}` the tuple's own span starts at `b`.
                Expr::Tuple(tuple) => {
                    self.expressions(&tuple.items);
                    let tag = set.span().start_offset as usize;
                    let start = tag + self.code[tag..].find('=').map_or(0, |equals| equals + 1);
                    self.enclose(start, &set.expr, format!(")|{MADE}"));
                }
                value => self.expression(value),
            },
            Stmt::SetBlock(set) => self.parts(&set.filter, &set.body),
            Stmt::AutoEscape(block) => self.parts([&block.enabled], &block.body),
            Stmt::FilterBlock(block) => self.parts([&block.filter], &block.body),
            Stmt::Macro(declared) => self.declaration(declared),
            Stmt::CallBlock(block) => {
                self.call(Some(&block.call.expr), &block.call.args);
                self.declaration(&block.macro_decl);
            }
            Stmt::Do(block) => self.call(Some(&block.call.expr), &block.call.args),
            Stmt::Block(block) => self.parts([], &block.body),
            Stmt::Import(_) | Stmt::FromImport(_) | Stmt::Extends(_) | Stmt::Include(_) => {
                self.refusal = Some("a template cannot include, import or extend a file".into());
            }
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => {}
        }
    }

    fn condition(&mut self, condition: &Expr<'_>) {
        match (condition, cell(condition)) {
            (_, Some(name)) => self.tested.push((end(condition), name)),
            (Expr::BinOp(both), _) if matches!(both.op, BinOpKind::ScAnd | BinOpKind::ScOr) => {
                self.condition(&both.left);
                self.condition(&both.right);
            }
            _ => self.expression(condition),
        }
    }

    fn expression(&mut self, expression: &Expr<'_>) {
        if let Some(name) = cell(expression) {
            self.read.insert(name);
            return;
        }
        match expression {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::Slice(slice) => {
                self.expressions([&slice.expr].into_iter().chain(&slice.start).chain(&slice.stop).chain(&slice.step));
            }
            Expr::UnaryOp(unary) if matches!(unary.op, UnaryOpKind::Not) => self.condition(&unary.expr),
            Expr::UnaryOp(unary) => self.expression(&unary.expr),
            Expr::BinOp(binary) => self.operator(binary.op, &binary.left, &binary.right, expression),
            Expr::Compare(chain) => {
                self.expression(&chain.expr);
                chain.ops.iter().fold(&chain.expr, |left, link| {
                    self.expression(&link.expr);
                    use CompareOpKind::{Gt, Gte, Lt, Lte};
                    self.comparison(left, &link.expr, matches!(link.op, Lt | Lte | Gt | Gte));
                    &link.expr
                });
            }
            Expr::IfExpr(either) => {
                self.condition(&either.test_expr);
                self.expressions([&either.true_expr].into_iter().chain(&either.false_expr));
            }
            Expr::Filter(filter) => {
                self.require("filter", filter.name, is_filter(&JINJA.empty_state(), filter.name));
                self.call(filter.expr.as_ref(), &filter.args);
            }
            Expr::Test(test) => {
                self.require("test", test.name, is_test(&JINJA.empty_state(), test.name));
                self.call(Some(&test.expr), &test.args);
            }
            Expr::GetAttr(attribute) => self.expression(&attribute.expr),
            Expr::GetItem(item) => self.expressions([&item.expr, &item.subscript_expr]),
            Expr::Call(call) => self.call(Some(&call.expr), &call.args),
            Expr::List(list) => self.expressions(&list.items),
            Expr::Tuple(tuple) => self.expressions(&tuple.items),
            Expr::Map(map) => self.expressions(map.keys.iter().chain(&map.values)),
        }
        if matches!(expression, Expr::List(_) | Expr::Tuple(_) | Expr::Map(_)) {
            self.enclose(expression.span().start_offset as usize, expression, format!("|{MADE})"));
        }
    }

    fn operator(&mut self, operator: BinOpKind, left: &Expr<'_>, right: &Expr<'_>, whole: &Expr<'_>) {
        self.expressions([left, right]);
        match operator {
            // No list can be added to a number or a text.
            BinOpKind::Add if matches!(left, Expr::Const(_)) || matches!(right, Expr::Const(_)) => {}
            BinOpKind::Add | BinOpKind::Mul => {
                self.enclose(whole.span().start_offset as usize, whole, format!(")|{MADE}"));
            }
            BinOpKind::Concat => {
                let cells = [left, right].into_iter().filter(|side| cell(side).is_some());
                self.insertions.extend(cells.map(|side| (end(side), format!("|{PRINTED}"))));
            }
            BinOpKind::Lt | BinOpKind::Lte | BinOpKind::Gt | BinOpKind::Gte => self.comparison(left, right, true),
            BinOpKind::Eq | BinOpKind::Ne => self.comparison(left, right, false),
            BinOpKind::In if matches!(right, Expr::List(_) | Expr::Tuple(_)) => self.comparison(left, right, false),
            _ => {}
        }
    }

    fn comparison(&mut self, left: &Expr<'_>, right: &Expr<'_>, is_ordered: bool) {
        for (side, other) in [(left, right), (right, left)] {
            if let Some((name, other)) = cell(side).zip(specimen(other)) {
                self.insertions.push((end(side), format!("|{COMPARED}({}, {other}, {is_ordered})", json!(name))));
            }
        }
    }

    fn enclose(&mut self, start: usize, expression: &Expr<'_>, closing: String) {
        self.insertions.extend([(start, "(".into()), (end(expression), closing)]);
    }

    fn require(&mut self, kind: &str, name: &str, is_known: bool) {
        if !is_known {
            self.refusal = Some(format!("there is no {kind} `{}`", excerpt(name)));
        }
    }

    fn declaration(&mut self, declared: &Macro<'_>) {
        self.parts(&declared.defaults, &declared.body);
    }

    fn call(&mut self, subject: Option<&Expr<'_>>, arguments: &[CallArg<'_>]) {
        self.expressions(subject);
        for CallArg::Pos(value) | CallArg::Kwarg(_, value) | CallArg::PosSplat(value) | CallArg::KwargSplat(value) in
            arguments
        {
            self.expression(value);
        }
    }

    fn parts<'t>(
        &mut self,
        expressions: impl IntoIterator<Item = &'t Expr<'t>>,
        statements: impl IntoIterator<Item = &'t Stmt<'t>>,
    ) {
        self.expressions(expressions);
        statements.into_iter().for_each(|statement| self.statement(statement));
    }

    fn expressions<'t>(&mut self, expressions: impl IntoIterator<Item = &'t Expr<'t>>) {
        expressions.into_iter().for_each(|expression| self.expression(expression));
    }
}

fn end(expression: &Expr<'_>) -> usize {
    expression.span().end_offset as usize
}

/// Code that reads the same part of `row` or `params`, if the expression does no more than that.
fn cell(expression: &Expr<'_>) -> Option<String> {
    let holder = |holder: &Expr<'_>| match holder {
        Expr::Var(root) => ["row", "params"].contains(&root.id).then(|| root.id.to_owned()),
        _ => cell(holder),
    };
    let item = |of: &Expr<'_>, key: &Expr<'_>| {
        let Expr::Const(key) = key else { return None };
        let is_word =
            |key: &&str| key.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_') && !key.is_empty();
        Some(match key.value.as_str().filter(is_word) {
            Some(word) => format!("{}.{word}", holder(of)?),
            None => format!("{}[{}]", holder(of)?, json!(key.value)),
        })
    };
    match expression {
        Expr::GetAttr(attribute) => Some(format!("{}.{}", holder(&attribute.expr)?, attribute.name)),
        Expr::GetItem(got) => item(&got.expr, &got.subscript_expr),
        Expr::Call(call) => match (&call.expr, &call.args[..]) {
            (Expr::GetAttr(method), [CallArg::Pos(key)] | [CallArg::Pos(key), CallArg::Pos(Expr::Const(_))])
                if method.name == "get" =>
            {
                item(&method.expr, key)
            }
            _ => None,
        },
        _ => None,
    }
}

/// Code for a value of the kind that the expression gives, or holds, where that can be told without running it.
fn specimen(expression: &Expr<'_>) -> Option<String> {
    match expression {
        Expr::Const(constant) if constant.value.is_number() => Some("0".into()),
        Expr::Const(constant) if constant.value.kind() == ValueKind::Bool => Some("true".into()),
        Expr::UnaryOp(unary) if matches!(unary.op, UnaryOpKind::Neg) => Some("0".into()),
        Expr::List(list) => specimen(list.items.first()?),
        Expr::Tuple(tuple) => specimen(tuple.items.first()?),
        Expr::Var(name) if name.id == "epoch" => Some("0".into()),
        Expr::Call(_) => None,
        _ => cell(expression),
    }
}
