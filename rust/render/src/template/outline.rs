//! Whether an engine takes a template to loop over the parts of a message's content.
//!
//! Each engine decides that from the template's syntax tree, and hands it strings if not. What counts is
//! the engine's guess, so these are its rules, blind spots and all.

use minijinja::machinery::ast::{Call, CallArg, Expr, ForLoop, Macro, Set, Stmt};

#[derive(Default)]
pub struct Outline<'tree> {
    pub macros: Vec<&'tree Macro<'tree>>,
    /// Each with the macro that it is in.
    loops: Vec<(&'tree ForLoop<'tree>, Option<&'tree Macro<'tree>>)>,
    assignments: Vec<&'tree Set<'tree>>,
    calls: Vec<&'tree Call<'tree>>,
}

impl<'tree> Outline<'tree> {
    pub fn of(tree: &'tree Stmt<'tree>) -> Self {
        let mut outline = Self::default();
        outline.statements(std::slice::from_ref(tree), None);
        outline
    }

    pub fn takes_parts_in_sglang(&self, source: &str) -> bool {
        let usual_names = ["message", "msg", "m"].map(String::from);
        ["image", "audio", "video", "vision"].iter().any(|word| source.contains(word))
            || self.loops.iter().any(|(each, _)| is_content(&each.iter, &usual_names))
    }

    pub fn takes_parts_in_vllm(&self) -> bool {
        let lists = self.aliases_of_messages();
        let over_messages = self.loops.iter().filter(|(each, _)| is_any_of(&each.iter, &lists));
        // vLLM gives up, and passes strings, at a loop that unpacks its items.
        let Some(messages) = over_messages.map(|(each, _)| dotted(&each.target)).collect::<Option<Vec<_>>>()
        else {
            return false;
        };
        let over_content = self.loops.iter().find(|(each, within)| {
            is_content(&each.iter, &messages)
                || matches!(&each.iter, Expr::Var(variable) if match within {
                    Some(within) => self.is_given_content(within, variable.id, &messages),
                    None => variable.id == "content",
                })
        });
        over_content.is_some_and(|(each, _)| matches!(each.target, Expr::Var(_)))
    }

    /// `messages`, and every variable or namespace attribute that is set to it or to a part of it.
    fn aliases_of_messages(&self) -> Vec<String> {
        let mut names = vec!["messages".to_owned()];
        loop {
            let mut found = Vec::new();
            for assignment in &self.assignments {
                let Some(target) = dotted(&assignment.target) else { continue };
                if let Expr::Call(call) = &assignment.expr
                    && dotted(&call.expr).as_deref() == Some("namespace")
                {
                    found.extend(call.args.iter().filter_map(|argument| match argument {
                        CallArg::Kwarg(key, value) if is_any_of(value, &names) => {
                            Some(format!("{target}.{key}"))
                        }
                        _ => None,
                    }));
                } else if is_any_of(&assignment.expr, &names) {
                    found.push(target);
                }
            }
            found.retain(|name| !names.contains(name));
            if found.is_empty() {
                return names;
            }
            names.append(&mut found);
        }
    }

    /// Whether some call of the macro passes a message's content as this parameter.
    fn is_given_content(&self, callee: &Macro, parameter: &str, messages: &[String]) -> bool {
        let Some(position) = callee.args.iter().position(|name| dotted(name).as_deref() == Some(parameter))
        else {
            return false;
        };
        let calls = self.calls.iter().filter(|call| dotted(&call.expr).as_deref() == Some(callee.name));
        calls.flat_map(|call| call.args.iter().enumerate()).any(|(index, argument)| match argument {
            CallArg::Pos(value) => index == position && is_content(value, messages),
            CallArg::Kwarg(key, value) => *key == parameter && is_content(value, messages),
            CallArg::PosSplat(_) | CallArg::KwargSplat(_) => false,
        })
    }

    fn statements(&mut self, statements: &'tree [Stmt<'tree>], within: Option<&'tree Macro<'tree>>) {
        for statement in statements {
            let (expressions, bodies): (Vec<_>, [&[_]; 2]) = match statement {
                Stmt::Template(template) => (vec![], [&template.children, &[]]),
                Stmt::EmitExpr(emit) => (vec![&emit.expr], [&[], &[]]),
                Stmt::IfCond(branch) => (vec![&branch.expr], [&branch.true_body, &branch.false_body]),
                Stmt::WithBlock(with) => {
                    (with.assignments.iter().map(|pair| &pair.1).collect(), [&with.body, &[]])
                }
                Stmt::SetBlock(block) => (block.filter.iter().collect(), [&block.body, &[]]),
                Stmt::FilterBlock(block) => (vec![&block.filter], [&block.body, &[]]),
                Stmt::ForLoop(each) => {
                    self.loops.push((each, within));
                    (each.filter_expr.iter().chain([&each.iter]).collect(), [&each.body, &each.else_body])
                }
                Stmt::Set(assignment) => {
                    self.assignments.push(assignment);
                    (vec![&assignment.expr], [&[], &[]])
                }
                Stmt::Macro(definition) => {
                    self.macros.push(definition);
                    self.statements(&definition.body, Some(definition));
                    continue;
                }
                _ => continue,
            };
            self.expressions(expressions);
            for body in bodies {
                self.statements(body, within);
            }
        }
    }

    fn expressions(&mut self, mut pending: Vec<&'tree Expr<'tree>>) {
        let values = |arguments: &'tree [CallArg<'tree>]| {
            arguments.iter().map(|argument| {
                let (CallArg::Pos(value)
                | CallArg::Kwarg(_, value)
                | CallArg::PosSplat(value)
                | CallArg::KwargSplat(value)) = argument;
                value
            })
        };
        while let Some(expression) = pending.pop() {
            match expression {
                Expr::Var(_) | Expr::Const(_) => {}
                Expr::Slice(it) => {
                    pending.extend([&it.start, &it.stop, &it.step].into_iter().flatten().chain([&it.expr]))
                }
                Expr::UnaryOp(it) => pending.push(&it.expr),
                Expr::BinOp(it) => pending.extend([&it.left, &it.right]),
                Expr::Compare(it) => pending.extend(it.ops.iter().map(|step| &step.expr).chain([&it.expr])),
                Expr::IfExpr(it) => {
                    pending.extend(it.false_expr.iter().chain([&it.test_expr, &it.true_expr]))
                }
                Expr::Filter(it) => pending.extend(values(&it.args).chain(&it.expr)),
                Expr::Test(it) => pending.extend(values(&it.args).chain([&it.expr])),
                Expr::GetAttr(it) => pending.push(&it.expr),
                Expr::GetItem(it) => pending.extend([&it.expr, &it.subscript_expr]),
                Expr::List(it) => pending.extend(&it.items),
                Expr::Tuple(it) => pending.extend(&it.items),
                Expr::Map(it) => pending.extend(it.keys.iter().chain(&it.values)),
                Expr::Call(it) => {
                    self.calls.push(it);
                    pending.extend(values(&it.args).chain([&it.expr]));
                }
            }
        }
    }
}

/// A variable, or an attribute of one, as it is written.
fn dotted(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Var(variable) => Some(variable.id.to_owned()),
        Expr::GetAttr(attribute) => Some(format!("{}.{}", dotted(&attribute.expr)?, attribute.name)),
        _ => None,
    }
}

/// What is left without filters, tests and slices.
fn subject<'a>(expression: &'a Expr<'a>) -> &'a Expr<'a> {
    match expression {
        Expr::Filter(filter) if let Some(inner) = &filter.expr => subject(inner),
        Expr::Test(test) => subject(&test.expr),
        Expr::Slice(slice) => subject(&slice.expr),
        _ => expression,
    }
}

fn is_any_of(expression: &Expr, names: &[String]) -> bool {
    dotted(subject(expression)).is_some_and(|name| names.contains(&name))
}

fn is_content(expression: &Expr, messages: &[String]) -> bool {
    let owner = match subject(expression) {
        Expr::GetAttr(attribute) if attribute.name == "content" => &attribute.expr,
        Expr::GetItem(item) if literal(&item.subscript_expr) == Some("content") => &item.expr,
        _ => return false,
    };
    dotted(owner).is_some_and(|name| messages.contains(&name))
}

/// The text of a string literal.
pub fn literal<'a>(expression: &'a Expr) -> Option<&'a str> {
    if let Expr::Const(constant) = expression { constant.value.as_str() } else { None }
}
