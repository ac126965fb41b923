//! Questions about regular expressions that have to be answered before a reply starts.

use std::collections::HashMap;

use llguidance::derivre::{self, RegexAst, RegexBuilder};

use super::spelling::class_source;
use super::{Node, Regex};
use crate::Result;
use crate::grammar::budget::Budget;

/// How long the search for one match may take, in `derivre`'s units.
const MAX_FUEL: u64 = 100_000;
const FUEL_PER_STEP: u64 = 20;
/// The least that compiling an expression costs.
const STEPS_TO_COMPILE: usize = 100;

/// Each answer is `None` if the expression is too complex to tell.
#[derive(Default)]
pub struct Solver {
    compiled: HashMap<Regex, Option<derivre::Regex>>,
}

impl Solver {
    pub fn is_empty(&mut self, regex: &Regex, budget: &mut Budget) -> Result<Option<bool>> {
        budget.spend(regex.size)?;
        if !regex.has_intersection() {
            return Ok(Some(regex.is_nothing()));
        }
        Ok(self.compile(regex, budget)?.map(derivre::Regex::always_empty))
    }

    pub fn matches(&mut self, regex: &Regex, text: &str, budget: &mut Budget) -> Result<Option<bool>> {
        if regex.is_any_text() {
            return Ok(Some(true));
        }
        budget.spend(regex.size / 8 + text.len())?;
        let Some(compiled) = self.compile(regex, budget)? else { return Ok(None) };
        let mut state = compiled.initial_state();
        for byte in text.bytes() {
            let before = compiled.cost();
            state = compiled.transition(state, byte);
            budget.spend(((compiled.cost() - before) / FUEL_PER_STEP) as usize)?;
        }
        Ok(Some(compiled.is_accepting(state)))
    }

    fn compile(&mut self, regex: &Regex, budget: &mut Budget) -> Result<Option<&mut derivre::Regex>> {
        if regex.is_too_deep() {
            return Ok(None);
        }
        if !self.compiled.contains_key(regex) {
            budget.spend(regex.size.saturating_add(STEPS_TO_COMPILE))?;
            let mut builder = RegexBuilder::new();
            let compiled = builder.mk(&regex.ast()).and_then(|root| builder.into_regex_limited(root, MAX_FUEL)).ok();
            budget.spend((compiled.as_ref().map_or(MAX_FUEL, derivre::Regex::cost) / FUEL_PER_STEP) as usize)?;
            self.compiled.insert(regex.clone(), compiled);
        }
        Ok(self.compiled.get_mut(regex).and_then(Option::as_mut))
    }
}

impl Regex {
    fn has_intersection(&self) -> bool {
        match &*self.node {
            Node::Literal(_) | Node::Class(_) | Node::AnyBytes => false,
            Node::Concat(parts) | Node::Or(parts) => parts.iter().any(Self::has_intersection),
            Node::And(..) | Node::Except(..) => true,
            Node::Repeat(item, ..) => item.has_intersection(),
        }
    }

    fn ast(&self) -> RegexAst {
        let count = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
        match &*self.node {
            Node::Literal(text) => RegexAst::Literal(text.clone()),
            Node::Class(ranges) => RegexAst::Regex(class_source(ranges.iter().copied())),
            Node::AnyBytes => RegexAst::Not(Box::new(RegexAst::NoMatch)),
            Node::Concat(parts) => RegexAst::Concat(parts.iter().map(Self::ast).collect()),
            Node::Or(alternatives) => RegexAst::Or(alternatives.iter().map(Self::ast).collect()),
            Node::And(left, right) => RegexAst::And(vec![left.ast(), right.ast()]),
            Node::Except(left, right) => RegexAst::And(vec![left.ast(), RegexAst::Not(Box::new(right.ast()))]),
            Node::Repeat(item, min, max) => {
                RegexAst::Repeat(Box::new(item.ast()), count(*min), max.map_or(u32::MAX, count))
            }
        }
    }
}
