//! Builds the graph of one function. The ops' schemas say everything about their operands.

use std::collections::HashMap;
use std::path::Path;

use anekit_base::{Error, Result};
use anekit_ir::{Builder, Graph, Op, Operand, Value};
use smallvec::{SmallVec, smallvec};

use super::parser;
use super::source::Source;
use super::syntax::{self, Function, Name, Program, Statement};
use super::value::ValueReader;
use super::weights::WeightFiles;

pub fn import(source: Source<'_>, folder: &Path, name: Option<&str>, weights: &WeightFiles) -> Result<Graph> {
    let program = parser::parse(source)?;
    let values = ValueReader { source, folder, weights };
    let importer = Importer { source, values, builder: Builder::new(), variables: HashMap::new() };
    importer.function(choose(source, &program, name)?)
}

fn choose<'p, 't>(
    source: Source<'_>,
    program: &'p Program<'t>,
    name: Option<&str>,
) -> Result<&'p Function<'t>> {
    let wanted = name.unwrap_or("main");
    let mut named = program.functions.iter().filter(|function| function.name.text == wanted);
    match (named.next(), named.next(), program.functions.as_slice()) {
        (_, Some(second), _) => Err(defined_twice(source, second.name)),
        (Some(function), ..) => Ok(function),
        (.., [only]) if name.is_none() => Ok(only),
        (.., all) => {
            let names: Vec<_> = all.iter().map(|function| function.name.text).collect();
            Err(Error::invalid(
                format!("{} has no function `{wanted}`; it has {}", source.name, names.join(", ")),
                "name one of its functions",
            ))
        }
    }
}

fn defined_twice(source: Source<'_>, name: Name<'_>) -> Error {
    source.invalid(name.span, format!("`{}` is defined twice", name.text), "rename or remove one of them")
}

struct Importer<'t> {
    source: Source<'t>,
    values: ValueReader<'t>,
    builder: Builder,
    variables: HashMap<&'t str, Value>,
}

impl<'t> Importer<'t> {
    fn function(mut self, function: &Function<'t>) -> Result<Graph> {
        let source = self.source;
        for syntax::Variable { ty, name } in &function.parameters {
            let input = self.builder.input(name.text, self.values.ty(ty)?);
            self.define(*name, input.map_err(|error| source.locate(name.span, error))?)?;
        }
        function.statements.iter().try_for_each(|statement| self.statement(statement))?;
        if function.outputs.is_empty() {
            return Err(source.invalid(
                function.name.span,
                "the function has no outputs",
                "name one after `->`",
            ));
        }
        for &name in &function.outputs {
            let value = self.variable(name)?;
            self.builder.output(name.text, value).map_err(|error| source.locate(name.span, error))?;
        }
        Ok(self.builder.finish())
    }

    fn statement(&mut self, statement: &Statement<'t>) -> Result<()> {
        let op = statement.op;
        let results = match op.text {
            "const" => smallvec![self.constant(statement)?],
            _ => self.node(statement)?,
        };
        if results.len() != statement.results.len() {
            let (made, named) = (results.len(), statement.results.len());
            let cause = format!("`{}` gives {made} result(s), but the statement names {named}", op.text);
            return Err(self.source.invalid(op.span, cause, "declare one variable for each result"));
        }
        for (syntax::Variable { ty, name }, value) in statement.results.iter().zip(results) {
            let (declared, inferred) = (self.values.ty(ty)?, self.builder.ty(value));
            if declared != *inferred {
                let cause =
                    format!("`{}` is declared {declared}, but `{}` gives {inferred}", name.text, op.text);
                return Err(self.source.invalid(ty.span, cause, "correct the type or the operands"));
            }
            self.define(*name, value)?;
        }
        Ok(())
    }

    fn constant(&mut self, statement: &Statement<'t>) -> Result<Value> {
        match self.attribute(statement, "val")? {
            Some(value) if statement.arguments.is_empty() => self.inline(value),
            _ => Err(self.source.invalid(
                statement.op.span,
                "`const` takes no operands, and its value as the attribute `val`",
                "write it as in `const()[val = int32(1)]`",
            )),
        }
    }

    fn node(&mut self, statement: &Statement<'t>) -> Result<SmallVec<[Value; 1]>> {
        let (source, name) = (self.source, statement.op);
        let op = Op::from_name(name.text).filter(|op| !op.is_composite()).ok_or_else(|| {
            let cause = format!("the op `{}` is not implemented", name.text);
            source.unsupported(name.span, cause, "express it with other ops, or export the model without it")
        })?;
        let slots = op.schema().slots;
        let position = |name: Name<'_>| slots.iter().position(|slot| slot.name == name.text);
        let mut operands = vec![Operand::Absent; slots.len()];
        let mut fill = |name: Name<'_>, operand: Operand| {
            let Some(position) = position(name) else {
                let known: Vec<_> = slots.iter().map(|slot| slot.name).collect();
                let cause = format!("the operand `{}` of `{op}` is not implemented", name.text);
                return Err(source.unsupported(name.span, cause, format!("use only {}", known.join(", "))));
            };
            match std::mem::replace(&mut operands[position], operand) {
                Operand::Absent => Ok(()),
                _ => Err(defined_twice(source, name)),
            }
        };
        for argument in &statement.arguments {
            fill(argument.name, self.operand(argument)?)?;
        }
        // Other attributes are annotations, such as those of Apple's compiler.
        for attribute in statement.attributes.iter().filter(|attribute| position(attribute.name).is_some()) {
            if !op.is_constexpr() {
                let cause = format!("`{}` is an operand of `{op}`, not an attribute", attribute.name.text);
                return Err(source.invalid(attribute.name.span, cause, "move it into the round brackets"));
            }
            fill(attribute.name, Operand::Value(self.inline(&attribute.value)?))?;
        }
        let label = match self.attribute(statement, "name")? {
            Some(value) => self.values.string(value)?,
            None => "",
        };
        let variable = statement.results.first().map_or("", |result| result.name.text);
        self.builder.label(if label.is_empty() { variable } else { label });
        self.builder.apply(op, operands).map_err(|error| source.locate(name.span, error))
    }

    fn operand(&mut self, argument: &syntax::Argument<'t>) -> Result<Operand> {
        let mut single = |operand: &syntax::Operand<'t>| match operand {
            syntax::Operand::Variable(name) => self.variable(*name),
            syntax::Operand::Value(value) => self.inline(value),
            syntax::Operand::Tuple(_) => Err(self.source.invalid(
                argument.name.span,
                "tuples of operands do not nest",
                "write one flat tuple",
            )),
        };
        match &argument.operand {
            syntax::Operand::Tuple(items) => {
                items.iter().map(single).collect::<Result<_>>().map(Operand::Values)
            }
            operand => single(operand).map(Operand::Value),
        }
    }

    fn attribute<'s>(
        &self,
        statement: &'s Statement<'t>,
        name: &str,
    ) -> Result<Option<&'s syntax::Value<'t>>> {
        let mut named = statement.attributes.iter().filter(|attribute| attribute.name.text == name);
        match (named.next(), named.next()) {
            (_, Some(second)) => Err(defined_twice(self.source, second.name)),
            (first, None) => Ok(first.map(|attribute| &attribute.value)),
        }
    }

    fn inline(&mut self, value: &syntax::Value<'t>) -> Result<Value> {
        Ok(self.builder.add_constant(self.values.tensor(value)?))
    }

    fn variable(&self, name: Name<'t>) -> Result<Value> {
        self.variables.get(name.text).copied().ok_or_else(|| {
            let remedy = match name.text {
                "true" | "false" => "give the value its type, as in `bool(true)`",
                _ => "check the spelling, and define it before it is used",
            };
            self.source.invalid(name.span, format!("`{}` is not defined", name.text), remedy)
        })
    }

    fn define(&mut self, name: Name<'t>, value: Value) -> Result<()> {
        match self.variables.insert(name.text, value) {
            None => Ok(()),
            Some(_) => Err(defined_twice(self.source, name)),
        }
    }
}
