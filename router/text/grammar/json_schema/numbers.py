"""Sets of numbers as terminals.

llguidance's own ranges let 0 through `exclusiveMinimum: 0` and keep 0.5 out of `maximum: 0.55`, and they do not allow
for the rounding of a long number to a double.
"""

import json
import math
from fractions import Fraction

from batonserve.router.text.grammar.json_schema.shapes import Bound, Numbers, Values, exact

MAX_LISTED = 1000
_PLACES = 40
"""A bounded number has up to so many digits before its point, and is told from its bound within so many after it."""
_LARGEST = Fraction(10**_PLACES - 1)
_SAFE_INTEGER = Fraction(2**53 - 1)
_WHOLE = "(?:0|[1-9][0-9]{0,199})"
_FRACTION = r"(?:\.[0-9]+)?"
_MANTISSA = rf"[1-9]{_FRACTION}[eE]"
_ANY_NUMBER = rf"/-?(?:{_WHOLE}{_FRACTION}(?:[eE][+-]?[0-9]{{1,2}})?|{_MANTISSA}[+-]?[12][0-9][0-9])/"
"""None of them overflows a double."""


def is_empty(numbers: Numbers) -> bool:
    low, high = _closed_range(numbers)
    return low > high


def listed(numbers: Numbers, most: int = MAX_LISTED) -> Values | None:
    """All of them, if they are so few."""
    low, high = _closed_range(numbers)
    step = numbers.step or Fraction(1)
    if (numbers.step is None and low < high) or (high - low) / step >= most:
        return None
    multiples = (low + index * step for index in range((high - low) // step + 1))
    return Values(int(number) if number.denominator == 1 else float(number) for number in multiples)


def exact_as_doubles(step: Fraction | None) -> Numbers:
    """The range in which a fraction's multiples have 15 digits. A finer step is left alone, since few would remain."""
    places = len(_decimals(step)) if step else 0
    if not 0 < places <= 6:
        return Numbers()
    limit = Fraction(10 ** (15 - places))
    return Numbers(Bound(-limit), Bound(limit))


def has_terminal(numbers: Numbers) -> bool:
    """Whether the digits after the point tell if a number is a multiple of the step."""
    step = numbers.step
    return step is None or (step.numerator == 1 and (step.denominator <= 200 or _decimals(step).lstrip("0") == "1"))


def number_terminal(numbers: Numbers) -> str:
    fraction = _FRACTION if numbers.step is None else _multiples(numbers.step)
    if not (numbers.low or numbers.high):
        return _ANY_NUMBER if numbers.step is None else f"/-?{_WHOLE}{fraction}/"
    low, high = _closed_range(numbers)
    positive = _magnitudes(max(low, Fraction(0)), high, fraction)
    smallest = numbers.step or Fraction(1, 10**_PLACES)
    if low == -high:
        return f'"-"? ({positive})'
    negative = _magnitudes(max(-high, Fraction(0) if high >= 0 else smallest), -low, fraction) if low < 0 else None
    return " | ".join(filter(None, [positive, negative and f'"-" ({negative})']))


def multiples_rule(numbers: Numbers) -> str:
    """For any other step. Only llguidance's own compiler of schemas can write remainders."""
    assert numbers.step is not None
    whole = numbers.step.denominator == 1
    convert = int if whole else float
    schema = {"type": "integer" if whole else "number", "multipleOf": convert(numbers.step)}
    low, high = _closed_range(numbers)
    if numbers.low and (low > -_SAFE_INTEGER or numbers.high):
        schema["minimum"] = convert(max(low, -_SAFE_INTEGER))
    if numbers.high:
        schema["maximum"] = convert(min(high, _SAFE_INTEGER))
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


def _closed_range(numbers: Numbers) -> tuple[Fraction, Fraction]:
    """The least and the greatest that are written."""
    mirrored = numbers.high and Bound(-numbers.high.value, numbers.high.exclusive)
    return _least(numbers.low, numbers.step), -_least(mirrored, numbers.step)


def _least(bound: Bound | None, step: Fraction | None) -> Fraction:
    value = -_LARGEST if bound is None else max(bound.value, -_LARGEST)
    if value > _LARGEST:
        return 2 * _LARGEST
    if bound and bound.exclusive:
        # A longer number could round to the bound itself.
        value = value + step / 2 if step else exact(math.nextafter(value, math.inf))
    unit = step or Fraction(1, 10**_PLACES)
    return math.ceil(value / unit) * unit


def _decimals(number: Fraction) -> str:
    """The digits after the point."""
    return f"{math.floor(number % 1 * 10**_PLACES):0{_PLACES}}".rstrip("0")


def _multiples(step: Fraction) -> str:
    """What may follow the whole part."""
    if step == 1:
        return ""
    if _decimals(step).lstrip("0") == "1":
        return rf"(?:\.[0-9]{{1,{len(_decimals(step))}}})?"
    endings = (_decimals(index * step) or "0" for index in range(step.denominator))
    return rf"(?:\.(?:{'|'.join(endings)})0?)?"


def _magnitudes(low: Fraction, high: Fraction, fraction: str) -> str | None:
    """The numbers without a sign from `low` to `high`."""
    if low > high:
        return None
    parts = [f"/(?:0|[1-9][0-9]{{0,{len(str(int(high))) - 1}}}){fraction}/"]
    if low > 0:
        parts.append(f"/{_above(low, inclusive=True)}/")
    if high < _LARGEST:
        parts.append(f"~/{_above(high, inclusive=False)}/")
    plain = " & ".join(parts)
    scientific = _scientific(low, high) if fraction == _FRACTION else None
    return f"{plain} | {scientific}" if scientific else plain


def _above(bound: Fraction, inclusive: bool) -> str:
    """Among well-formed numbers: the first digit that differs from the bound's is greater."""
    whole = str(int(bound))
    decimals = _decimals(bound)
    significant = decimals.lstrip("0")
    regex = ".*" if inclusive else "0*[1-9].*"
    for digit in reversed(significant):
        regex = f"{digit}{regex}" if digit == "9" else f"(?:[{int(digit) + 1}-9].*|{digit}{regex})"
    if zeros := len(decimals) - len(significant):
        regex = f"(?:0{{0,{zeros - 1}}}[1-9].*|0{{{zeros}}}{regex})"
    if decimals or not inclusive:
        regex = rf"\.{regex}"
    for later, digit in enumerate(reversed(whole)):
        greater = f"[{int(digit) + 1}-9][0-9]{{{later}}}.*"
        regex = f"{digit}{regex}" if digit == "9" else f"(?:{greater}|{digit}{regex})"
    return f"[0-9]{{{len(whole) + 1}}}.*|{regex}"


def _scientific(low: Fraction, high: Fraction) -> str | None:
    """Such as 3e-5, for each power of ten whose whole decade is in the range."""
    first = math.floor(math.log10(low)) - 1 if low else -_PLACES
    while low and Fraction(10) ** first < low:
        first += 1
    last = math.floor(math.log10(high)) + 1 if high else first - 1
    while last >= first and Fraction(10) ** (last + 1) > high:
        last -= 1
    negative = _exponents(range(max(-last, 1), -first + 1))
    positive = _exponents(range(max(first, 0), last + 1))
    exponents = "|".join(filter(None, [negative and f"-{negative}", positive and rf"\+?{positive}"]))
    return f"/{_MANTISSA}(?:{exponents})/" if exponents else None


def _exponents(powers: range) -> str | None:
    decades: dict[int, list[int]] = {}
    for power in powers:
        decades.setdefault(power // 10, []).append(power % 10)
    options = [f"{tens or '0?'}[{units[0]}-{units[-1]}]" for tens, units in decades.items()]
    return f"(?:{'|'.join(options)})" if options else None
