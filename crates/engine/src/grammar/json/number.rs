//! The numbers that a schema allows.

use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Value, json};

use super::decimal::Decimal;
use super::number_set::{Bound, Numbers};
use super::reader::{Part, Reader, keyword};
use crate::Result;

/// `llguidance` reads bounds as floats, which are exact up to 15 digits.
const MAX_EXACT_UNITS: i128 = 999_999_999_999_999;
const STEPS_TO_COMPILE_MULTIPLES: usize = 500;

impl<'a> Reader<'a, '_> {
    pub(super) fn numbers(&mut self, parts: &[Part<'a>], integer: bool) -> Result<Option<Numbers>> {
        // Whole constants without a type stay integers, since clients read them as such.
        let is_whole_constant = |part: &Part| matches!(part, Part::Constant(value) if !value.is_f64());
        let is_float = !integer && (!keyword(parts, "type").is_empty() || !parts.iter().any(is_whole_constant));
        let mut numbers = Numbers { decimals: integer.then_some(0), is_float, ..Numbers::default() };
        for part in parts {
            if let Part::Constant(Value::Number(number)) = part {
                let exactly = Bound { value: Decimal::of(number), inclusive: true };
                numbers.raise_min(exactly.clone());
                numbers.lower_max(exactly);
            }
            for bound in self.bounds(*part, "minimum", "exclusiveMinimum")? {
                numbers.raise_min(bound);
            }
            for bound in self.bounds(*part, "maximum", "exclusiveMaximum")? {
                numbers.lower_max(bound);
            }
        }
        let mut step: Option<(&Value, Decimal)> = None;
        for value in keyword(parts, "multipleOf") {
            let factor = value.as_number().map(Decimal::of).filter(|factor| !factor.negative && !factor.is_zero());
            let so_far = step.as_ref().map(|(_, step)| step.clone()).or(integer.then(|| Decimal::from_scaled(1, 0)));
            match factor.and_then(|factor| least_common_multiple(so_far.as_ref().unwrap_or(&factor), &factor)) {
                Some(multiple) => step = Some((value, multiple)),
                None => self.skip(value, "it must be a positive number of at most 9 digits")?,
            }
        }
        if numbers.is_empty() {
            return Ok(None);
        }
        match step {
            Some((value, step)) => self.multiples(numbers, &step, value),
            None => Ok(Some(numbers)),
        }
    }

    fn bounds(&self, part: Part<'a>, inclusive: &str, exclusive: &str) -> Result<Vec<Bound>> {
        let mut bounds = Vec::new();
        // In draft 4, the exclusive keyword is a boolean that modifies the other.
        let is_exclusive = part.get(exclusive) == Some(&Value::Bool(true));
        let exclusive = part.get(exclusive).filter(|value| !value.is_boolean());
        for (value, inclusive) in [(part.get(inclusive), !is_exclusive), (exclusive, false)] {
            match value {
                Some(Value::Number(number)) => bounds.push(Bound { value: Decimal::of(number), inclusive }),
                Some(other) => self.skip(other, "it must be a number")?,
                None => {}
            }
        }
        Ok(bounds)
    }

    fn multiples(&mut self, numbers: Numbers, step: &Decimal, source: &Value) -> Result<Option<Numbers>> {
        let (scale, units) = (step.scale(), step.scaled_floor(step.scale()).unwrap_or(1));
        let (first, last) = numbers.scaled_range(scale);
        let first = first.map(|first| first + (-first).rem_euclid(units));
        let last = last.map(|last| last - last.rem_euclid(units));
        if first.zip(last).is_some_and(|(first, last)| first > last) {
            return Ok(None);
        }
        if numbers.constant().is_some() || units == 1 {
            return Ok(Some(Numbers { decimals: Some(scale), ..numbers }));
        }

        self.budget.spend(STEPS_TO_COMPILE_MULTIPLES)?;
        let float = |units: i128| Decimal::from_scaled(units, scale).to_string().parse::<f64>().ok();
        let mut schema = json!({"type": if scale == 0 { "integer" } else { "number" }, "multipleOf": float(units)});
        let mut in_reach = true;
        for (name, bound, scaled, sign) in [("minimum", &numbers.min, first, -1), ("maximum", &numbers.max, last, 1)] {
            let Some(bound) = bound else { continue };
            // A bound that is too far out to be exact is drawn in.
            let far_out = if bound.value.negative { i128::MIN } else { i128::MAX };
            let scaled = scaled.unwrap_or(far_out / 2);
            in_reach &= scaled * sign >= -MAX_EXACT_UNITS;
            schema[name] = float(scaled.clamp(-MAX_EXACT_UNITS, MAX_EXACT_UNITS)).into();
        }
        let builder = GrammarBuilder::new(None, ParserLimits::default());
        if !in_reach || JsonCompileOptions::default().json_to_llg(builder, schema.clone()).is_err() {
            self.skip(source, "this step cannot be enforced; count in whole steps instead")?;
            return Ok(Some(numbers));
        }
        schema["x-guidance"] = json!({"whitespace_flexible": false});
        Ok(Some(Numbers { multiples: Some(schema), ..numbers }))
    }
}

/// `None` if it has more than 9 digits.
fn least_common_multiple(left: &Decimal, right: &Decimal) -> Option<Decimal> {
    let scale = left.scale().max(right.scale());
    let (left, right) = (left.scaled_floor(scale)?, right.scaled_floor(scale)?);
    let (mut divisor, mut remainder) = (left, right);
    while remainder != 0 {
        (divisor, remainder) = (remainder, divisor % remainder);
    }
    let multiple = (left / divisor).checked_mul(right).filter(|&multiple| multiple < 1_000_000_000 && scale <= 9)?;
    Some(Decimal::from_scaled(multiple, scale))
}
