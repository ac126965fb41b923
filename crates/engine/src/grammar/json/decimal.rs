//! Exact decimal numbers, and regular expressions for the numerals above one. A 64-bit bound does not fit a float.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;

use serde_json::Number;

use crate::grammar::regex::Regex;

/// Exponents have at most two digits, so that no numeral rounds to zero or to infinity when it is read as a float.
const MAX_EXPONENT: i64 = 99;
/// Enough for `1.0` and `0.50`, while a reply cannot run on in zeros.
const MAX_TRAILING_ZEROS: u64 = 3;
/// JSON encoders write floats of these orders of magnitude without an exponent.
const PLAIN_EXPONENTS: Range<i64> = -3..16;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Decimal {
    /// Never set for zero.
    pub negative: bool,
    /// Without leading zeros, but `0` rather than empty.
    whole: String,
    /// Without trailing zeros.
    fraction: String,
}

impl Decimal {
    pub fn of(number: &Number) -> Self {
        // A float is displayed with the fewest digits that identify it, which are those that the schema's author wrote.
        let float = number.as_f64().filter(|_| number.is_f64());
        Self::parse(&float.map_or_else(|| number.to_string(), |float| float.to_string()))
    }

    /// `units` times ten to the power of `-scale`.
    pub fn from_scaled(units: i128, scale: usize) -> Self {
        let digits = format!("{:0>1$}", units.unsigned_abs(), scale + 1);
        let (whole, fraction) = digits.split_at(digits.len() - scale);
        Self::parse(&format!("{}{whole}.{fraction}", if units < 0 { "-" } else { "" }))
    }

    fn parse(text: &str) -> Self {
        let unsigned = text.trim_start_matches('-');
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let mut number = Self { negative: false, whole: whole.into(), fraction: fraction.trim_end_matches('0').into() };
        number.negative = text.starts_with('-') && !number.is_zero();
        number
    }

    pub fn is_zero(&self) -> bool {
        self.whole == "0" && self.fraction.is_empty()
    }

    /// The number of digits after the point.
    pub fn scale(&self) -> usize {
        self.fraction.len()
    }

    /// The number times ten to the power of `scale`, rounded down, if that has at most 37 digits.
    pub fn scaled_floor(&self, scale: usize) -> Option<i128> {
        let digits = format!("{}{:0<scale$.scale$}", self.whole, self.fraction);
        let magnitude: i128 = digits.parse().ok().filter(|_| digits.len() <= 37)?;
        Some(if self.negative { -magnitude - i128::from(self.scale() > scale) } else { magnitude })
    }

    /// The ways to write this number as a float: `1` and `1.0`, or `0.00001` and `1e-05`.
    pub fn float_numerals(&self) -> Regex {
        let padded = |number: &Self| {
            let zeros = Regex::literal("0").repeat(1, Some(MAX_TRAILING_ZEROS));
            let padding = if number.fraction.is_empty() { zero_fraction() } else { zeros };
            Regex::concat([Regex::literal(number.to_string()), padding.optional()])
        };
        let scientific = (!self.is_zero()).then(|| self.scientific());
        let scientific = scientific.filter(|(_, exponent)| !PLAIN_EXPONENTS.contains(exponent));
        let scientific = scientific.map(|(mantissa, exponent)| {
            Regex::concat([padded(&Self { negative: self.negative, ..mantissa }), exponents(exponent, exponent)])
        });
        Regex::any_of(scientific.into_iter().chain([padded(self)]))
    }

    /// The unsigned mantissa and the exponent of a number that is not zero.
    fn scientific(&self) -> (Self, i64) {
        let digits = format!("{}{}", self.whole, self.fraction);
        let significant = digits.trim_start_matches('0');
        let exponent = significant.len() as i64 - self.fraction.len() as i64 - 1;
        (Self::parse(&format!("{}.{}", &significant[..1], &significant[1..])), exponent)
    }

    /// The numerals of `notation` that are greater than this number, or equal to it if `or_equal`.
    pub fn numerals_above(&self, or_equal: bool, notation: Notation) -> Regex {
        let minus = |magnitudes| Regex::concat([Regex::literal("-"), magnitudes]);
        if self.negative {
            let closer_to_zero = notation.unsigned().except(self.magnitudes_above(!or_equal, notation));
            return Regex::any_of([notation.unsigned(), minus(closer_to_zero)]);
        }
        let negative_zero = (self.is_zero() && or_equal && notation == Notation::Plain).then(|| minus(self.equal()));
        Regex::any_of(negative_zero.into_iter().chain([self.magnitudes_above(or_equal, notation)]))
    }

    fn magnitudes_above(&self, or_equal: bool, notation: Notation) -> Regex {
        match notation {
            Notation::Plain => Regex::any_of(or_equal.then(|| self.equal()).into_iter().chain([self.greater()])),
            Notation::Scientific if self.is_zero() => notation.unsigned(),
            Notation::Scientific => {
                let (mantissa, exponent) = self.scientific();
                let greater_mantissa = mantissa.magnitudes_above(or_equal, Notation::Plain).and(mantissas());
                Regex::any_of([
                    Regex::concat([mantissas(), exponents(exponent + 1, MAX_EXPONENT)]),
                    Regex::concat([greater_mantissa, exponents(exponent, exponent)]),
                ])
            }
        }
    }

    /// The plain, unsigned numerals of this magnitude.
    fn equal(&self) -> Regex {
        let zeros = |min| Regex::literal("0").repeat(min, None);
        let fraction = match self.fraction.as_str() {
            "" => Regex::concat([Regex::literal("."), zeros(1)]).optional(),
            fraction => Regex::concat([Regex::literal(format!(".{fraction}")), zeros(0)]),
        };
        Regex::concat([Regex::literal(&self.whole), fraction])
    }

    /// The plain, unsigned numerals of a greater magnitude: longer ones, and those whose first other digit is greater.
    fn greater(&self) -> Regex {
        let (whole, fraction) = (&self.whole, &self.fraction);
        let mut wholes = vec![Regex::concat([Regex::range('1', '9'), digits(whole.len(), None)])];
        let mut fractions = vec![Regex::concat([Regex::literal(fraction), nonzero_digits()])];
        // Runs of zeros are taken at once, since a float's bound may have 300 of them.
        let significant = whole.trim_end_matches('0');
        for (index, digit) in significant.char_indices() {
            let left = whole.len() - index - 1;
            wholes.push(Regex::concat([Regex::literal(&whole[..index]), digit_above(digit), digits(left, Some(left))]));
        }
        let zeros = whole.len() - significant.len();
        wholes.push(Regex::concat([Regex::literal(significant), not_all_zeros(zeros)]));

        let zeros = fraction.len() - fraction.trim_start_matches('0').len();
        if zeros > 0 {
            let fewer_zeros = Regex::literal("0").repeat(0, Some(zeros as u64 - 1));
            fractions.push(Regex::concat([fewer_zeros, Regex::range('1', '9'), digits(0, None)]));
        }
        for (index, digit) in fraction.char_indices().skip(zeros) {
            fractions.push(Regex::concat([Regex::literal(&fraction[..index]), digit_above(digit), digits(0, None)]));
        }
        Regex::any_of([
            Regex::concat([Regex::any_of(wholes), optional_fraction()]),
            Regex::concat([Regex::literal(format!("{whole}.")), Regex::any_of(fractions)]),
        ])
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let magnitudes =
            (self.whole.len(), &self.whole, &self.fraction).cmp(&(other.whole.len(), &other.whole, &other.fraction));
        other.negative.cmp(&self.negative).then(if self.negative { magnitudes.reverse() } else { magnitudes })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (sign, point) = (if self.negative { "-" } else { "" }, if self.fraction.is_empty() { "" } else { "." });
        write!(formatter, "{sign}{}{point}{}", self.whole, self.fraction)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    /// Such as `0.015`.
    Plain,
    /// Such as `1.5e-2`, with one digit from 1 to 9 before the point.
    Scientific,
}

impl Notation {
    pub fn unsigned(self) -> Regex {
        match self {
            Self::Plain => Regex::concat([unsigned_integers(), optional_fraction()]),
            Self::Scientific => Regex::concat([mantissas(), exponents(-MAX_EXPONENT, MAX_EXPONENT)]),
        }
    }
}

/// Numerals with at most `decimals` digits after the point.
pub fn unsigned_with_decimals(decimals: usize) -> Regex {
    let fraction = Regex::concat([Regex::literal("."), digits(1, Some(decimals))]);
    Regex::concat([unsigned_integers(), fraction.optional()])
}

/// What makes a float of a whole number, such as `.0`.
pub fn zero_fraction() -> Regex {
    Regex::concat([Regex::literal("."), Regex::literal("0").repeat(1, Some(MAX_TRAILING_ZEROS))])
}

fn unsigned_integers() -> Regex {
    Regex::any_of([Regex::literal("0"), Regex::concat([Regex::range('1', '9'), digits(0, None)])])
}

/// The start of any exponent, and its digits.
pub fn any_exponent() -> Regex {
    let sign = Regex::any_of(["+", "-", ""].map(Regex::literal));
    Regex::concat([Regex::any_of(["e", "E"].map(Regex::literal)), sign, digits(1, None)])
}

fn digits(min: usize, max: Option<usize>) -> Regex {
    Regex::range('0', '9').repeat(min as u64, max.map(|max| max as u64))
}

fn digit_above(digit: char) -> Regex {
    Regex::range((digit as u8 + 1).into(), '9')
}

fn nonzero_digits() -> Regex {
    Regex::concat([Regex::literal("0").repeat(0, None), Regex::range('1', '9'), digits(0, None)])
}

fn not_all_zeros(count: usize) -> Regex {
    if count == 0 { Regex::nothing() } else { digits(count, Some(count)).and(nonzero_digits()) }
}

fn optional_fraction() -> Regex {
    Regex::concat([Regex::literal("."), digits(1, None)]).optional()
}

fn mantissas() -> Regex {
    Regex::concat([Regex::range('1', '9'), optional_fraction()])
}

/// `e` and an exponent in `first..=last`, which may have a leading zero, as in `1e-05`.
fn exponents(first: i64, last: i64) -> Regex {
    let magnitudes = |first: i64, last: i64| {
        let digit = |value: i64| char::from(b'0' + value as u8);
        let decade = |tens: i64| {
            let (low, high) = ((first - 10 * tens).clamp(0, 10), (last - 10 * tens).clamp(-1, 9));
            let lead = if tens == 0 { Regex::literal("0").optional() } else { Regex::literal(digit(tens)) };
            if low > high { Regex::nothing() } else { Regex::concat([lead, Regex::range(digit(low), digit(high))]) }
        };
        Regex::any_of((0..=MAX_EXPONENT / 10).map(decade))
    };
    let signed = Regex::any_of([
        Regex::concat([Regex::literal("+").optional(), magnitudes(first, last)]),
        Regex::concat([Regex::literal("-"), magnitudes(-last, -first)]),
    ]);
    Regex::concat([Regex::any_of(["e", "E"].map(Regex::literal)), signed])
}
