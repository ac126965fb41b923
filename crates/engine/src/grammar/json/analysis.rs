//! What can be settled only once the whole schema is read: which sets have values, `oneOf`, and `uniqueItems`.
//!
//! A grammar must not let a reply begin a value that it cannot finish, so the empty sets have to be known.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::Value;

use super::members::{MAX_UNIQUE_ITEMS, can_count};
use super::reader::Reader;
use super::shape::{ANYTHING, Object, SetId, Shape, ValueSet, Variant};
use crate::Result;
use crate::grammar::budget::Budget;
use crate::grammar::regex::Solver;

/// How deep into two objects a difference between them is looked for.
const MAX_COMPARISON_DEPTH: usize = 8;

impl<'a> Reader<'a, '_> {
    /// Returns, for each set, whether it has a value.
    pub(super) fn analyze(&mut self, root: SetId) -> Result<Vec<bool>> {
        let mut inhabited = self.inhabited()?;
        if self.options.lenient {
            // The sets that are empty in themselves go first, since they may be why others are.
            for innermost in [true, false] {
                self.drop_contradictions(&inhabited, innermost);
                inhabited = self.inhabited()?;
            }
        }
        for id in 0..self.sets.len() {
            if !self.options.lenient {
                self.separate_branches(id, &inhabited)?;
            }
            for index in 0..self.sets[id].variants.len() {
                self.settle_counts(id, index, &inhabited)?;
            }
        }
        let inhabited = self.inhabited()?;
        if inhabited[root] {
            Ok(inhabited)
        } else {
            Err(self.refusal(self.culprit(root, &inhabited), "nothing matches it"))
        }
    }

    fn inhabited(&mut self) -> Result<Vec<bool>> {
        let mut inhabited = vec![false; self.sets.len()];
        inhabited[ANYTHING] = true;
        loop {
            let mut found = false;
            // A set's members mostly have later ids, so few rounds are needed.
            for (id, set) in self.sets.iter().enumerate().rev() {
                if !inhabited[id] {
                    self.budget.spend(1 + set.variants.iter().map(|variant| variant.shape.width()).sum::<usize>())?;
                    inhabited[id] = set.variants.iter().any(|variant| variant.shape.is_inhabited(&inhabited));
                    found |= inhabited[id];
                }
            }
            if !found {
                return Ok(inhabited);
            }
        }
    }

    /// Lets a required property that nothing matches have any value.
    fn drop_contradictions(&mut self, inhabited: &[bool], innermost: bool) {
        let has_no_shape: Vec<bool> = self.sets.iter().map(|set| set.variants.is_empty()).collect();
        for (_, set) in self.sets.iter_mut().enumerate().filter(|&(id, _)| !inhabited[id]) {
            for variant in &mut set.variants {
                let Shape::Object(object) = &mut variant.shape else { continue };
                for property in &mut object.properties {
                    if property.required && !inhabited[property.value] && (has_no_shape[property.value] || !innermost) {
                        property.value = ANYTHING;
                    }
                }
            }
        }
    }

    /// The innermost schema that leaves the empty set `id` without values.
    fn culprit(&self, mut id: SetId, inhabited: &[bool]) -> &'a Value {
        let (mut culprit, mut visited) = (self.document.root, HashSet::new());
        while visited.insert(id) {
            let source = self.sets[id].source.filter(|source| source.is_object());
            culprit = source.unwrap_or(culprit);
            let inner = match self.sets[id].variants.first().map(|variant| &variant.shape) {
                Some(Shape::Object(object)) => {
                    let required = object.properties.iter().filter(|property| property.required);
                    required.map(|property| property.value).find(|&value| !inhabited[value])
                }
                Some(Shape::Array(array)) => {
                    array.prefix.iter().copied().chain([array.rest]).find(|&item| !inhabited[item])
                }
                _ => None,
            };
            id = inner.unwrap_or(id);
        }
        culprit
    }

    /// A grammar can only offer alternatives, which is what `oneOf` means if no value matches two of its branches.
    fn separate_branches(&mut self, id: SetId, inhabited: &[bool]) -> Result<()> {
        let variants = &self.sets[id].variants;
        let in_one_of =
            |&(_, variant): &(usize, &Variant)| !variant.one_of.is_empty() && variant.shape.is_inhabited(inhabited);
        let branches: Vec<(usize, &Variant)> = variants.iter().enumerate().filter(in_one_of).collect();
        // A long list of constants, each with a title, need not be compared pair by pair.
        let mut constants = HashSet::new();
        if branches.iter().all(|(_, variant)| variant.shape.constant().is_some_and(|text| constants.insert(text))) {
            return Ok(());
        }
        let mut comparer = Comparer { sets: &self.sets, inhabited, solver: &mut self.solver, budget: self.budget };
        let (mut discriminators, mut overlapping) = (Vec::new(), None);
        'pairs: for (position, &(left_index, left)) in branches.iter().enumerate() {
            for &(right_index, right) in &branches[position + 1..] {
                comparer.budget.spend(left.one_of.len() * right.one_of.len())?;
                let Some(one_of) = parting_one_of(left, right) else { continue };
                if comparer.shapes_are_disjoint(&left.shape, &right.shape, 0)? {
                    continue;
                }
                let Some([in_left, in_right]) = comparer.discriminator(&left.shape, &right.shape)? else {
                    overlapping = Some(one_of);
                    break 'pairs;
                };
                discriminators.extend([(left_index, in_left), (right_index, in_right)]);
            }
        }
        if let Some(one_of) = overlapping {
            return Err(self.refusal(one_of, "the branches of this oneOf may overlap; use anyOf"));
        }
        for (variant, property) in discriminators {
            if let Shape::Object(object) = &mut self.sets[id].variants[variant].shape {
                object.properties[property].discriminates = true;
            }
        }
        Ok(())
    }

    /// Checks what needs the parser to remember earlier members, of which it can hold only 64 bits.
    fn settle_counts(&mut self, id: SetId, index: usize, inhabited: &[bool]) -> Result<()> {
        let mut choices = None;
        match &self.sets[id].variants[index].shape {
            Shape::Array(array) => {
                let is_short = array.possible_count(inhabited).max.is_some_and(|max| max <= 1);
                if let Some(unique) = array.unique.filter(|_| !is_short) {
                    let items = &self.sets[array.rest].variants;
                    self.budget.spend(items.len())?;
                    let constants: Option<HashSet<String>> = items.iter().map(|item| item.shape.constant()).collect();
                    choices = constants.map(|constants| constants.len());
                    choices = choices.filter(|&count| count <= MAX_UNIQUE_ITEMS && array.prefix.is_empty());
                    if choices.is_none() {
                        let cause =
                            format!("uniqueItems is enforced only for an enum of up to {MAX_UNIQUE_ITEMS} values");
                        self.skip(unique, format_args!("{cause}; remove repeats after the reply"))?;
                    }
                }
            }
            Shape::Object(object) if !self.options.any_order && !can_count(object) => {
                let source = object.count_source.unwrap_or(self.document.root);
                self.skip(source, "the properties cannot be counted when so many are optional")?;
            }
            _ => {}
        }
        if let Shape::Array(array) = &mut self.sets[id].variants[index].shape {
            match choices {
                Some(choices) => array.count = array.count.at_most(choices),
                None => array.unique = None,
            }
        }
        Ok(())
    }
}

/// A `oneOf` of which the two variants took different branches.
fn parting_one_of<'a>(left: &Variant<'a>, right: &Variant<'a>) -> Option<&'a Value> {
    let parts = |&&(one_of, branch): &&(&Value, usize)| {
        right.one_of.iter().any(|&(other, other_branch)| ptr::eq(one_of, other) && branch != other_branch)
    };
    left.one_of.iter().find(parts).map(|&(one_of, _)| one_of)
}

/// Proves that no value has two shapes. When in doubt, it says that one may.
struct Comparer<'r, 'a> {
    sets: &'r [ValueSet<'a>],
    inhabited: &'r [bool],
    solver: &'r mut Solver,
    budget: &'r mut Budget,
}

impl Comparer<'_, '_> {
    fn sets_are_disjoint(&mut self, left: SetId, right: SetId, depth: usize) -> Result<bool> {
        if !self.inhabited[left] || !self.inhabited[right] {
            return Ok(true);
        }
        if left == right || depth == MAX_COMPARISON_DEPTH {
            return Ok(false);
        }
        for left in &self.sets[left].variants {
            for right in &self.sets[right].variants {
                self.budget.spend(1)?;
                if !self.shapes_are_disjoint(&left.shape, &right.shape, depth + 1)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn shapes_are_disjoint(&mut self, left: &Shape, right: &Shape, depth: usize) -> Result<bool> {
        Ok(match (left, right) {
            (Shape::Null, Shape::Null) => false,
            (Shape::Boolean(left), Shape::Boolean(right)) => left != right,
            (Shape::Number(left), Shape::Number(right)) => left.is_disjoint_from(right),
            (Shape::String(left), Shape::String(right)) => match (left.as_literal(), right.as_literal()) {
                (Some(left), Some(right)) => left != right,
                _ => self.solver.is_empty(&left.clone().and(right.clone()), self.budget)? == Some(true),
            },
            (Shape::Array(left), Shape::Array(right)) => {
                let count = left.possible_count(self.inhabited).and(right.possible_count(self.inhabited));
                let mut differs = count.is_empty();
                for index in (0..=left.prefix.len().max(right.prefix.len())).take(count.min as usize) {
                    self.budget.spend(1)?;
                    let [left, right] = [left, right].map(|array| *array.prefix.get(index).unwrap_or(&array.rest));
                    differs = differs || self.sets_are_disjoint(left, right, depth)?;
                }
                differs
            }
            (Shape::Object(left), Shape::Object(right)) => {
                self.requires_what_is_ruled_out(left, right, depth)?
                    || self.requires_what_is_ruled_out(right, left, depth)?
            }
            _ => true,
        })
    }

    /// Whether `object` requires a property whose values `other` never has for that key.
    fn requires_what_is_ruled_out(&mut self, object: &Object, other: &Object, depth: usize) -> Result<bool> {
        self.budget.spend((object.properties.len() + other.properties.len()) / 8)?;
        let listed: HashMap<&str, SetId> =
            other.properties.iter().map(|property| (property.name.as_str(), property.value)).collect();
        for property in object.properties.iter().filter(|property| property.required) {
            let mut ruled_out = true;
            match listed.get(property.name.as_str()) {
                Some(&value) => ruled_out = self.sets_are_disjoint(property.value, value, depth)?,
                None => {
                    for &(_, value) in &other.others {
                        ruled_out = ruled_out && self.sets_are_disjoint(property.value, value, depth)?;
                    }
                }
            }
            if ruled_out {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// An optional property that would tell two objects apart if both had it, as its index in each. pydantic leaves the
    /// tag of a discriminated union optional if it has a default.
    fn discriminator(&mut self, left: &Shape, right: &Shape) -> Result<Option<[usize; 2]>> {
        let (Shape::Object(left), Shape::Object(right)) = (left, right) else { return Ok(None) };
        for (in_left, property) in left.properties.iter().enumerate() {
            self.budget.spend(1 + right.properties.len() / 8)?;
            let Some(in_right) = right.properties.iter().position(|other| other.name == property.name) else {
                continue;
            };
            let values = [property.value, right.properties[in_right].value];
            if values.iter().all(|&value| self.inhabited[value]) && self.sets_are_disjoint(values[0], values[1], 0)? {
                return Ok(Some([in_left, in_right]));
            }
        }
        Ok(None)
    }
}
