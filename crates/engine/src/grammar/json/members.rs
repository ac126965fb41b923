//! Rules for the members of an object, or of an array of distinct values, where more than one order is allowed.
//!
//! Listing the orders would take a rule for each subset. Instead the rules carry `llguidance`'s 64-bit parameter, which
//! records what has been written, and each alternative has a condition on it.

use super::shape::{Count, Object};
use crate::Result;
use crate::grammar::lark::Lark;

const PARAMETER_BITS: u32 = 64;
/// With their count, their flags fill the parameter.
pub const MAX_UNIQUE_ITEMS: usize = 58;
/// No reply has more members, so a counter need not go higher.
const MAX_COUNTED: u64 = u32::MAX as u64;
/// A parametric rule must have a condition, and `true` does not count as one.
const ALWAYS: &str = "ge(_, 0)";

pub struct Members<'a> {
    /// Each may occur once: its Lark text, and whether it must occur.
    pub listed: Vec<(String, bool)>,
    /// The rule for a member that is not listed, which may occur any number of times.
    pub other: Option<String>,
    /// How many members there may be in all.
    pub count: Count,
    /// Otherwise the required members keep their order, and come before any that is not listed.
    pub any_order: bool,
    pub comma: &'a str,
    pub close: &'a str,
}

/// Whether `minProperties` and `maxProperties` can be enforced while the required properties keep their order.
pub fn can_count(object: &Object) -> bool {
    let required = object.properties.iter().filter(|property| property.is_needed()).count();
    let optional = object.properties.len() - required;
    let counter_bits = counter_bits(object.count, required);
    counter_bits == 0 || has_room_for_flags(counter_bits, required, optional)
}

/// Whether each required property can have a flag, without which it could be left out when keys come in any order.
pub fn can_require_in_any_order(object: &Object) -> bool {
    let required = object.properties.iter().filter(|property| property.is_needed()).count();
    counter_bits(object.count, required) as usize + required <= PARAMETER_BITS as usize
}

/// The bits that it takes to count the members that are not required.
fn counter_bits(count: Count, required: usize) -> u32 {
    match count.less(required) {
        // Leaving out the empty object is enough.
        Count { min: 1, max: None } if required == 0 => 0,
        Count { min, max: None } => bits_for(min.min(MAX_COUNTED)),
        Count { max: Some(max), .. } => bits_for(max.min(MAX_COUNTED)).max(1),
    }
}

fn has_room_for_flags(counter_bits: u32, required: usize, optional: usize) -> bool {
    (counter_bits + bits_for(required as u64)) as usize + optional <= PARAMETER_BITS as usize
}

fn bits_for(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

/// How the parameter follows the listed members.
struct Tracking {
    /// For each member, the condition for it to come next, and the parameter after it.
    steps: Vec<(String, String)>,
    /// Every required member has been written.
    complete: Option<String>,
    /// Every listed member that may still be written has been. `None` if that never happens.
    exhausted: Option<String>,
}

impl Members<'_> {
    /// Defines the rules, and returns what follows the opening bracket.
    pub fn write(&self, lark: &mut Lark) -> Result<String> {
        let required = self.listed.iter().filter(|(_, required)| *required).count();
        let mut counter_bits = counter_bits(self.count, required);
        let tracking = if self.any_order {
            self.flag_all(counter_bits)
        } else if has_room_for_flags(counter_bits, required, self.listed.len() - required) {
            self.flag_optional(counter_bits, required)
        } else {
            counter_bits = 0;
            self.keep_order()
        };
        let (counter, optional) = (field(0, counter_bits), self.count.less(required));
        let counted = |bound: u64| bound.min(MAX_COUNTED);
        let has_room = optional.max.filter(|_| counter_bits > 0).map(|max| format!("lt({counter}, {})", counted(max)));
        let has_enough = (counter_bits > 0).then(|| format!("ge({counter}, {})", counted(optional.min)));

        let [listed, after, after_optional, others, after_others] = [(); 5].map(|()| lark.rule_name());
        let mut alternatives = Vec::new();
        for ((member, is_required), (may_come, update)) in self.listed.iter().zip(&tracking.steps) {
            let next = if *is_required || counter_bits == 0 { &after } else { &after_optional };
            let condition = all([Some(may_come.clone()), has_room.clone().filter(|_| !is_required)]);
            alternatives.push(format!("{member} {next}::{update} %if {condition}"));
        }
        lark.define(&format!("{listed}::_"), &alternatives.join("\n | "))?;
        lark.allow_alternatives(alternatives.len());

        // A comma is allowed only where a member can follow it.
        let is_full = has_room.as_ref().map(|has_room| all([Some(not(has_room)), tracking.complete.clone()]));
        let may_list =
            all([tracking.exhausted.as_ref().map(|exhausted| not(exhausted)), is_full.map(|full| not(&full))]);
        let may_close = all([tracking.complete.clone(), has_enough]);
        let may_add = all([has_room, tracking.complete.clone().filter(|_| !self.any_order)]);
        let (comma, close) = (self.comma, self.close);
        let mut onward = format!("{close} %if {may_close} | {comma} {listed}::_ %if {may_list}");
        let mut first = vec![];
        first.extend((required > 0 || optional.max != Some(0)).then(|| format!("{listed}::0")));
        first.extend((required == 0 && self.count.min == 0).then(|| close.to_owned()));
        if let Some(other) = self.other.as_ref().filter(|_| optional.max != Some(0)) {
            // A run is left-recursive, so that the parser's work does not grow with its length.
            let body = match counter_bits {
                0 => format!("{other} ({comma} {other})* {after_others}::_"),
                _ => format!("{other} {after_optional}::_"),
            };
            lark.define(&format!("{after_others}::_"), &onward)?;
            lark.define(&format!("{others}::_"), &format!("{body} %if {ALWAYS}"))?;
            onward += &format!(" | {comma} {others}::_ %if {may_add}");
            first.extend((required == 0 || self.any_order).then(|| format!("{others}::0")));
        }
        lark.define(&format!("{after}::_"), &onward)?;
        if counter_bits > 0 {
            // A copy of `after`, because `llguidance` panics if the reference that closes a cycle changes the parameter.
            let after_counting = lark.rule_name();
            lark.define(&format!("{after_counting}::_"), &onward)?;
            lark.define(&format!("{after_optional}::_"), &format!("{after_counting}::incr({counter}) %if {ALWAYS}"))?;
        }
        Ok(format!("({})", first.join(" | ")))
    }

    /// Each member has a flag while there are bits, the required ones first. One without a flag may be repeated.
    fn flag_all(&self, first_bit: u32) -> Tracking {
        let mut steps = vec![(ALWAYS.to_owned(), "_".to_owned()); self.listed.len()];
        let (mut bit, mut complete) = (first_bit, None);
        for required in [true, false] {
            let members = steps.iter_mut().zip(&self.listed).filter(|(_, member)| member.1 == required);
            for (step, _) in members.take((PARAMETER_BITS - bit) as usize) {
                *step = flag(bit);
                bit += 1;
            }
            if required && bit > first_bit {
                complete = Some(format!("is_ones({})", field(first_bit, bit)));
            }
        }
        let all_flagged = (bit - first_bit) as usize == self.listed.len();
        Tracking { steps, complete, exhausted: all_flagged.then(|| format!("is_ones({})", field(first_bit, bit))) }
    }

    /// The required members are counted, and each optional one has a flag.
    fn flag_optional(&self, first_bit: u32, required: usize) -> Tracking {
        let first_flag = first_bit + bits_for(required as u64);
        let progress = field(first_bit, first_flag);
        let (mut steps, mut written, mut bit) = (Vec::new(), 0, first_flag);
        for &(_, is_required) in &self.listed {
            if is_required {
                steps.push((format!("eq({progress}, {written})"), format!("incr({progress})")));
                written += 1;
            } else {
                steps.push(flag(bit));
                bit += 1;
            }
        }
        let complete = (required > 0).then(|| format!("eq({progress}, {required})"));
        let all_flags_set = (bit > first_flag).then(|| format!("is_ones({})", field(first_flag, bit)));
        Tracking { steps, exhausted: Some(all([complete.clone(), all_flags_set])), complete }
    }

    /// The parameter is the number of members that have been written or passed over.
    fn keep_order(&self) -> Tracking {
        let (mut steps, mut past_required) = (Vec::new(), 0);
        for (index, &(_, is_required)) in self.listed.iter().enumerate() {
            steps.push((format!("and(ge(_, {past_required}), le(_, {index}))"), (index + 1).to_string()));
            if is_required {
                past_required = index + 1;
            }
        }
        let exhausted = Some(format!("eq(_, {})", self.listed.len()));
        Tracking { steps, complete: Some(format!("ge(_, {past_required})")), exhausted }
    }
}

fn flag(bit: u32) -> (String, String) {
    (format!("bit_clear({bit})"), format!("set_bit({bit})"))
}

fn field(first_bit: u32, end_bit: u32) -> String {
    format!("[{first_bit}:{end_bit}]")
}

fn not(condition: &str) -> String {
    format!("not({condition})")
}

fn all(conditions: [Option<String>; 2]) -> String {
    match conditions {
        [Some(left), Some(right)] => format!("and({left}, {right})"),
        [left, right] => left.or(right).unwrap_or_else(|| ALWAYS.to_owned()),
    }
}
