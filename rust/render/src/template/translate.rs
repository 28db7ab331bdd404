//! Writes a template's syntax tree out again, with Python's operators replaced by filters.
//!
//! `{{ a + b }}` becomes `{{ (a|_add(b)) }}`. The filters that start with `_` are in `operators.rs` and
//! `methods.rs`. Every compound expression gets parentheses, and white space control is already applied.

use minijinja::machinery::ast::{
    BinOp, BinOpKind, Call, CallArg, CompareOpKind, Expr, Macro, Stmt, UnaryOpKind,
};

use super::outline::{Outline, literal};
use super::{methods, operators, unsupported_at};
use crate::error::Result;

#[derive(Default)]
pub struct Translation {
    pub text: String,
    /// For each line of `text` after the first, the line of the source.
    pub lines: Vec<u16>,
}

pub fn translate(tree: &Stmt, outline: &Outline) -> Result<Translation> {
    let with_defaults = outline.macros.iter().filter(|definition| !definition.defaults.is_empty());
    let macros_with_defaults = with_defaults.map(|definition| definition.name).collect();
    let mut translator = Translator { out: Translation::default(), line: 1, macros_with_defaults };
    translator.statement(tree)?;
    Ok(translator.out)
}

struct Translator<'a> {
    out: Translation,
    line: u16,
    macros_with_defaults: Vec<&'a str>,
}

impl Translator<'_> {
    fn write(&mut self, text: &str) {
        self.out.text.push_str(text);
        self.out.lines.extend(text.matches('\n').map(|_| self.line));
    }

    /// Each tag starts a line, so that an error's line tells which one failed.
    fn tag(&mut self, content: &str) {
        self.write(&format!("{{%\n{content} %}}"));
    }

    fn print(&mut self, expression: &str) {
        self.write(&format!("{{{{\n{expression} }}}}"));
    }

    fn verbatim(&mut self, text: &str) {
        if text.contains("endraw") || text.ends_with('{') {
            self.print(&quoted(text));
        } else if !text.is_empty() {
            self.write(&format!("{{% raw %}}{text}{{% endraw %}}"));
        }
    }

    fn block(&mut self, head: &str, body: &[Stmt], otherwise: &[Stmt]) -> Result<()> {
        self.tag(head);
        self.statements(body)?;
        if !otherwise.is_empty() {
            self.tag("else");
            self.statements(otherwise)?;
        }
        self.tag(&format!("end{}", head.split(' ').next().unwrap_or_default()));
        Ok(())
    }

    fn statements(&mut self, statements: &[Stmt]) -> Result<()> {
        statements.iter().try_for_each(|statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &Stmt) -> Result<()> {
        match statement {
            Stmt::Template(template) => self.statements(&template.children)?,
            Stmt::EmitRaw(raw) => self.verbatim(raw.raw),
            Stmt::EmitExpr(emit) if let Some(text) = literal(&emit.expr) => self.verbatim(text),
            Stmt::EmitExpr(emit) => {
                self.line = emit.span().start_line;
                self.print(&self.expression(&emit.expr));
            }
            Stmt::IfCond(branch) => {
                self.line = branch.span().start_line;
                self.block(
                    &format!("if {}", self.expression(&branch.expr)),
                    &branch.true_body,
                    &branch.false_body,
                )?;
            }
            Stmt::ForLoop(each) => {
                self.line = each.span().start_line;
                let filter = each.filter_expr.as_ref().map(|test| format!(" if {}", self.expression(test)));
                let head = format!(
                    "for {} in ({}|_iterated){}{}",
                    target(&each.target),
                    self.expression(&each.iter),
                    filter.unwrap_or_default(),
                    if each.recursive { " recursive" } else { "" },
                );
                self.block(&head, &each.body, &each.else_body)?;
            }
            Stmt::Set(set) => {
                self.line = set.span().start_line;
                self.tag(&format!("set {} = {}", target(&set.target), self.expression(&set.expr)));
            }
            // Jinja2 gives the body of these two a scope of its own.
            Stmt::SetBlock(set) => {
                let filter = set.filter.as_ref().map(|filter| format!("|{}", self.filters(filter)));
                self.tag(&format!("set {}{}", target(&set.target), filter.unwrap_or_default()));
                self.block("with", &set.body, &[])?;
                self.tag("endset");
            }
            Stmt::FilterBlock(block) => {
                self.tag(&format!("filter {}", self.filters(&block.filter)));
                self.block("with", &block.body, &[])?;
                self.tag("endfilter");
            }
            Stmt::WithBlock(with) => {
                // Jinja2 works out all the values before it assigns any.
                if with.assignments.len() > 1 {
                    return Err(unsupported_at(with.span().start_line, "a with block of several variables"));
                }
                let assign =
                    |(name, value): &(Expr, Expr)| format!("{} = {}", target(name), self.expression(value));
                self.block(&format!("with {}", commas(&with.assignments, assign)), &with.body, &[])?;
            }
            Stmt::Macro(definition) => self.definition(definition)?,
            Stmt::Continue(_) => self.tag("continue"),
            Stmt::Break(_) => self.tag("break"),
            Stmt::CallBlock(it) => return Err(unsupported_at(it.span().start_line, "a call block")),
            Stmt::AutoEscape(it) => return Err(unsupported_at(it.span().start_line, "an autoescape block")),
            Stmt::Do(it) => return Err(unsupported_at(it.span().start_line, "a do tag")),
        }
        Ok(())
    }

    fn definition(&mut self, definition: &Macro) -> Result<()> {
        let names: Vec<_> = definition.args.iter().map(target).collect();
        let (required, optional) = names.split_at(names.len() - definition.defaults.len());
        self.tag(&format!("macro {}({})", definition.name, names.join(", ")));
        if self.macros_with_defaults.contains(&definition.name) {
            for name in required {
                self.tag(&format!("set {name} = {name}|_received"));
            }
            // A default may use the parameters before it.
            for (name, default) in optional.iter().zip(&definition.defaults) {
                let default = self.expression(default);
                self.tag(&format!("set {name} = ({name}|_received) if {name} is defined else {default}"));
            }
        }
        self.statements(&definition.body)?;
        self.tag("endmacro");
        Ok(())
    }

    fn expression(&self, expression: &Expr) -> String {
        let of = |inner: &Expr| self.expression(inner);
        let or_nothing = |inner: &Option<Expr>| inner.as_ref().map_or_default(of);
        match expression {
            Expr::Var(variable) => variable.id.to_owned(),
            Expr::Const(constant) => {
                constant.value.as_str().map_or_else(|| format!("({:?})", constant.value), quoted)
            }
            Expr::List(list) => format!("[{}]", commas(&list.items, of)),
            Expr::Tuple(tuple) if tuple.items.is_empty() => "()".to_owned(),
            Expr::Tuple(tuple) => format!("({},)", commas(&tuple.items, of)),
            Expr::Map(map) => {
                let entry = |(key, value)| format!("{}: {}", of(key), of(value));
                format!("({{ {} }}|_dict)", commas(map.keys.iter().zip(&map.values), entry))
            }
            Expr::GetAttr(get) if operators::may_be_method(get.name) => {
                format!("({}|_attribute({}))", of(&get.expr), quoted(get.name))
            }
            Expr::GetAttr(get) => format!("{}.{}", of(&get.expr), get.name),
            Expr::GetItem(get) => match &get.subscript_expr {
                key @ Expr::Const(_) if !literal(key).is_some_and(operators::may_be_method) => {
                    format!("{}[{}]", of(&get.expr), of(key))
                }
                key => format!("({}|_item({}))", of(&get.expr), of(key)),
            },
            Expr::Slice(slice) => {
                let [start, stop, step] = [&slice.start, &slice.stop, &slice.step].map(or_nothing);
                format!("(({}|_sliceable)[{start}:{stop}:{step}]|_sliced)", of(&slice.expr))
            }
            Expr::UnaryOp(unary) => match unary.op {
                UnaryOpKind::Not => format!("(not {})", of(&unary.expr)),
                UnaryOpKind::Neg => format!("(-{})", of(&unary.expr)),
            },
            Expr::BinOp(binary) => self.binary(binary),
            Expr::Compare(chain) => {
                let lefts = [&chain.expr].into_iter().chain(chain.ops.iter().map(|step| &step.expr));
                let steps =
                    lefts.zip(&chain.ops).map(|(left, step)| self.comparison(left, step.op, &step.expr));
                format!("({})", steps.collect::<Vec<_>>().join(" and "))
            }
            Expr::IfExpr(choice) => {
                let otherwise = if choice.false_expr.is_some() { " else " } else { "" };
                let (value, test) = (of(&choice.true_expr), of(&choice.test_expr));
                format!("({value} if {test}{otherwise}{})", or_nothing(&choice.false_expr))
            }
            Expr::Filter(_) => format!("({})", self.filters(expression)),
            Expr::Test(test) => {
                format!("({} is {}({}))", of(&test.expr), test.name, self.arguments(&test.args, ""))
            }
            Expr::Call(call) => self.call(call),
        }
    }

    /// `value|one|two`, or `one|two` at the head of a block.
    fn filters(&self, expression: &Expr) -> String {
        let Expr::Filter(filter) = expression else { return self.expression(expression) };
        let input = filter.expr.as_ref().map_or_default(|input| self.filters(input) + "|");
        format!("{input}{}({})", filter.name, self.arguments(&filter.args, ""))
    }

    fn binary(&self, binary: &BinOp) -> String {
        let infix =
            |sign| format!("({} {sign} {})", self.expression(&binary.left), self.expression(&binary.right));
        let compared = |kind| self.comparison(&binary.left, kind, &binary.right);
        let chained = |filter| {
            let terms = terms(binary);
            format!(
                "({}|{filter}({}))",
                self.expression(terms[0]),
                commas(&terms[1..], |term| self.expression(term))
            )
        };
        match binary.op {
            BinOpKind::Add => chained("_add"),
            BinOpKind::Concat => chained("_concat"),
            BinOpKind::ScAnd => infix("and"),
            BinOpKind::ScOr => infix("or"),
            BinOpKind::Sub => infix("-"),
            // A list times a number is as lazy as a slice.
            BinOpKind::Mul => format!("({}|_sliced)", infix("*")),
            BinOpKind::Div => infix("/"),
            BinOpKind::FloorDiv => infix("//"),
            BinOpKind::Rem => infix("%"),
            BinOpKind::Pow => infix("**"),
            BinOpKind::Eq => compared(CompareOpKind::Eq),
            BinOpKind::Ne => compared(CompareOpKind::Ne),
            BinOpKind::Lt => compared(CompareOpKind::Lt),
            BinOpKind::Lte => compared(CompareOpKind::Lte),
            BinOpKind::Gt => compared(CompareOpKind::Gt),
            BinOpKind::Gte => compared(CompareOpKind::Gte),
            BinOpKind::In => compared(CompareOpKind::In),
        }
    }

    fn comparison(&self, left: &Expr, kind: CompareOpKind, right: &Expr) -> String {
        let operator = match kind {
            CompareOpKind::Eq => "==",
            CompareOpKind::Ne => "!=",
            CompareOpKind::Lt => "is lt",
            CompareOpKind::Lte => "is le",
            CompareOpKind::Gt => "is gt",
            CompareOpKind::Gte => "is ge",
            CompareOpKind::In => "is in",
            CompareOpKind::NotIn => "is not in",
        };
        format!("({} {operator}({}))", self.expression(left), self.expression(right))
    }

    fn call(&self, call: &Call) -> String {
        match (&call.expr, call.args.as_slice()) {
            (Expr::GetAttr(method), _) if methods::is_known(method.name) => {
                format!(
                    "({}|_{}({}))",
                    self.expression(&method.expr),
                    method.name,
                    self.arguments(&call.args, "")
                )
            }
            (Expr::GetAttr(method), _) if operators::may_be_method(method.name) => {
                format!("({}|_unknown_method)", quoted(method.name))
            }
            (Expr::Var(function), [CallArg::Pos(words)]) if function.id == "raise_exception" => {
                format!("({}|_refuse)", quoted(&own_words(words)))
            }
            (Expr::Var(function), _) if self.macros_with_defaults.contains(&function.id) => {
                format!("{}({})", function.id, self.arguments(&call.args, "|_passed"))
            }
            (callee, _) => format!("{}({})", self.expression(callee), self.arguments(&call.args, "")),
        }
    }

    fn arguments(&self, arguments: &[CallArg], filter: &str) -> String {
        commas(arguments, |argument| match argument {
            CallArg::Pos(value) => format!("{}{filter}", self.expression(value)),
            CallArg::Kwarg(name, value) => format!("{name}={}{filter}", self.expression(value)),
            CallArg::PosSplat(values) => format!("*{}", self.expression(values)),
            CallArg::KwargSplat(values) => format!("**{}", self.expression(values)),
        })
    }
}

/// The operands of `a + b + c`.
fn terms<'a>(binary: &'a BinOp<'a>) -> Vec<&'a Expr<'a>> {
    let mut all = match &binary.left {
        Expr::BinOp(left) if left.op as u8 == binary.op as u8 => terms(left),
        left => vec![left],
    };
    all.push(&binary.right);
    all
}

/// A template's complaint, without what it quotes from the request.
fn own_words(message: &Expr) -> String {
    match message {
        Expr::BinOp(it) if matches!(it.op, BinOpKind::Add | BinOpKind::Concat) => {
            own_words(&it.left) + &own_words(&it.right)
        }
        _ => literal(message).unwrap_or("…").to_owned(),
    }
}

/// What is assigned to: a variable, a namespace's attribute, or several of those.
fn target(expression: &Expr) -> String {
    match expression {
        Expr::GetAttr(attribute) => format!("{}.{}", target(&attribute.expr), attribute.name),
        Expr::List(list) => format!("({},)", commas(&list.items, target)),
        Expr::Var(variable) => variable.id.to_owned(),
        _ => unreachable!("the parser takes nothing else"),
    }
}

fn commas<T>(items: impl IntoIterator<Item = T>, spell: impl Fn(T) -> String) -> String {
    items.into_iter().map(spell).collect::<Vec<_>>().join(", ")
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
}
