//! A set of numbers, and the ways to write them.

use serde_json::Value;

use super::decimal::{Decimal, Notation, any_exponent, unsigned_with_decimals, zero_fraction};
use crate::grammar::regex::Regex;

#[derive(Clone, Default)]
pub struct Numbers {
    /// The most digits after the point, which is 0 for integers.
    pub decimals: Option<usize>,
    pub min: Option<Bound>,
    pub max: Option<Bound>,
    /// A model may write 1 as `1.0`. If it could not, then after `1.` it would be made to pick another number.
    pub is_float: bool,
    /// A schema for `llguidance`, whose lexer can test divisibility. It takes the place of the fields above.
    pub multiples: Option<Value>,
}

#[derive(Clone)]
pub struct Bound {
    pub value: Decimal,
    pub inclusive: bool,
}

impl Numbers {
    pub fn raise_min(&mut self, bound: Bound) {
        if self.min.as_ref().is_none_or(|min| (&bound.value, !bound.inclusive) > (&min.value, !min.inclusive)) {
            self.min = Some(bound);
        }
    }

    pub fn lower_max(&mut self, bound: Bound) {
        if self.max.as_ref().is_none_or(|max| (&bound.value, bound.inclusive) < (&max.value, max.inclusive)) {
            self.max = Some(bound);
        }
    }

    /// The first and the last number in range that have `scale` decimals, in units of the last decimal.
    pub fn scaled_range(&self, scale: usize) -> (Option<i128>, Option<i128>) {
        let is_unit = |bound: &Bound| bound.value.scale() <= scale;
        let first = |min: &Bound| Some(min.value.scaled_floor(scale)? + i128::from(!(is_unit(min) && min.inclusive)));
        let last = |max: &Bound| Some(max.value.scaled_floor(scale)? - i128::from(is_unit(max) && !max.inclusive));
        (self.min.as_ref().and_then(first), self.max.as_ref().and_then(last))
    }

    pub fn is_empty(&self) -> bool {
        let (Some(min), Some(max)) = (&self.min, &self.max) else { return false };
        let has_no_step = |decimals| matches!(self.scaled_range(decimals), (Some(first), Some(last)) if first > last);
        let has_no_number = min.value > max.value || (min.value == max.value && !(min.inclusive && max.inclusive));
        has_no_number || self.decimals.is_some_and(has_no_step)
    }

    pub fn constant(&self) -> Option<&Decimal> {
        let (min, max) = self.min.as_ref().zip(self.max.as_ref())?;
        (min.value == max.value).then_some(&min.value)
    }

    /// It may overlook that two sets of multiples have nothing in common.
    pub fn is_disjoint_from(&self, other: &Self) -> bool {
        let mut both = Self { decimals: self.decimals.into_iter().chain(other.decimals).min(), ..self.clone() };
        other.min.iter().for_each(|min| both.raise_min(min.clone()));
        other.max.iter().for_each(|max| both.lower_max(max.clone()));
        both.is_empty()
    }

    /// What may follow a numeral, if the numbers are floats that a step makes whole.
    pub fn padding(&self) -> Option<Regex> {
        let is_whole = self.multiples.as_ref().map_or(self.decimals == Some(0), |schema| schema["type"] == "integer");
        (self.is_float && is_whole).then(zero_fraction)
    }

    /// The ways to write the numbers, if they are not `multiples`.
    pub fn numerals(&self) -> Regex {
        if let Some(constant) = self.constant() {
            return if self.is_float { constant.float_numerals() } else { Regex::literal(constant.to_string()) };
        }
        let signed = |unsigned| match &self.min {
            Some(min) if !min.value.negative => unsigned,
            _ => Regex::concat([Regex::literal("-").optional(), unsigned]),
        };
        if let Some(decimals) = self.decimals {
            let numerals = self.in_range(signed(unsigned_with_decimals(decimals)), Notation::Plain);
            return Regex::concat([numerals].into_iter().chain(self.padding().map(Regex::optional)));
        }
        let plain = self.in_range(signed(Notation::Plain.unsigned()), Notation::Plain);
        let with_exponent = Regex::concat([plain.clone(), any_exponent()]);
        if self.min.is_none() && self.max.is_none() {
            return Regex::any_of([plain, with_exponent]);
        }
        // The mantissa must be in range too. Otherwise a model that writes 4.5 under a maximum of 1 would not be
        // stopped at the 4, but made to append `e-1`.
        let scientific = self.in_range(signed(Notation::Scientific.unsigned()), Notation::Scientific);
        Regex::any_of([plain, scientific.and(with_exponent)])
    }

    fn in_range(&self, mut numerals: Regex, notation: Notation) -> Regex {
        if let Some(min) = &self.min {
            numerals = numerals.and(min.value.numerals_above(min.inclusive, notation));
        }
        if let Some(max) = &self.max {
            numerals = numerals.except(max.value.numerals_above(!max.inclusive, notation));
        }
        numerals
    }
}
