"""A schedule of known peaks, such as `mon-fri 08:00-18:00 6; sat,sun 10:00-16:00 3`."""

import difflib
import functools
import re
import zoneinfo
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, tzinfo

MOST_PEAKS = 32
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MINUTES = 24 * 60
_PEAK = re.compile(r"(?:([a-z,-]+) )?([0-9]{1,2}:[0-9]{2})-([0-9]{1,2}:[0-9]{2}) ([0-9]{1,9})")


@dataclass(frozen=True)
class Peak:
    days: frozenset[int]
    """On which it begins. Monday is 0."""
    begins: int
    ends: int
    """Both are minutes by the local clock, from the midnight before it begins."""
    replicas: int


@dataclass(frozen=True)
class Schedule:
    peaks: tuple[Peak, ...]
    zone: tzinfo

    @property
    def highest(self) -> int:
        return max((peak.replicas for peak in self.peaks), default=0)

    def most_between(self, first: float, last: float) -> int:
        """The most replicas that it asks for at any moment between two Unix times."""
        if not self.peaks:
            return 0
        most = 0
        day = datetime.fromtimestamp(first, self.zone).date() - timedelta(days=1)  # a peak may run past midnight
        last_day = datetime.fromtimestamp(last, self.zone).date()
        while day <= last_day:
            midnight = datetime.combine(day, time(), self.zone)
            for peak in self.peaks:
                if day.weekday() in peak.days and peak.replicas > most:
                    begins = min(_moments(midnight, peak.begins))
                    ends = max(_moments(midnight, peak.ends))
                    if begins <= last and first < ends:
                        most = peak.replicas
            day += timedelta(days=1)
        return most


def _moments(midnight: datetime, minutes: int) -> tuple[float, float]:
    """When the clocks change, a time of day has two readings. A peak covers both."""
    local = midnight + timedelta(minutes=minutes)
    return local.timestamp(), local.replace(fold=1).timestamp()


def _week_minutes(peaks: tuple[Peak, ...]) -> list[int]:
    """The replicas that they ask for in each minute of the week."""
    week = [0] * (7 * _DAY_MINUTES)
    for peak in sorted(peaks, key=lambda peak: peak.replicas):
        for day in peak.days:
            for minute in range(day * _DAY_MINUTES + peak.begins, day * _DAY_MINUTES + peak.ends):
                week[minute % len(week)] = peak.replicas
    return week


@functools.lru_cache(maxsize=16)
def most_at_once(*pools: tuple[int, tuple[Peak, ...]]) -> int:
    """The most replicas that these pools have together. Each is its minimum and its peaks."""
    weeks = [[max(least, replicas) for replicas in _week_minutes(peaks)] for least, peaks in pools]
    return max(map(sum, zip(*weeks, strict=True)))


@functools.lru_cache(maxsize=16)
def read_peaks(text: str) -> tuple[Peak, ...]:
    entries = [entry for entry in re.split(r"[;\n]", text) if entry.strip()]
    if len(entries) > MOST_PEAKS:
        raise ValueError(f"it has {len(entries)} peaks, and may have {MOST_PEAKS}")
    return tuple(_read_peak(" ".join(entry.split())) for entry in entries)


def _read_peak(entry: str) -> Peak:
    parts = _PEAK.fullmatch(re.sub(r" ?([,-]) ?", r"\1", entry.lower().replace("\N{EN DASH}", "-")))
    if not parts:
        raise ValueError(f"{entry!r:.80} is not days, times and replicas, such as 'mon-fri 08:00-18:00 4'")
    begins = _read_minutes(parts[2])
    ends = _read_minutes(parts[3])
    if begins in (ends, _DAY_MINUTES):
        raise ValueError(f"{entry!r:.80} begins at its end or at 24:00. A whole day is 00:00-24:00")
    if ends < begins:
        ends += _DAY_MINUTES
    return Peak(_read_days(parts[1] or "daily"), begins, ends, int(parts[4]))


def _read_minutes(clock: str) -> int:
    hours, minutes = map(int, clock.split(":"))
    if minutes >= 60 or 60 * hours + minutes > _DAY_MINUTES:
        raise ValueError(f"{clock} is not a time from 00:00 to 24:00")
    return 60 * hours + minutes


def _read_days(text: str) -> frozenset[int]:
    days: set[int] = set()
    for span in ("mon-sun" if text == "daily" else text).split(","):
        first_name, dash, last_name = span.partition("-")
        first = _read_day(first_name)
        last = _read_day(last_name) if dash else first
        days.update((first + later) % 7 for later in range((last - first) % 7 + 1))
    return frozenset(days)


def _read_day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(f"{name!r:.40} is not a day. Write days like mon, mon-fri, sat,sun or daily")


@functools.lru_cache(maxsize=16)
def read_zone(name: str) -> tzinfo:
    """By its IANA name, in any case."""
    if name.upper() == "UTC":
        return UTC
    known = {zone.lower(): zone for zone in zoneinfo.available_timezones() - {"localtime"}}  # hosts differ in that one
    if name.lower() in known:
        return zoneinfo.ZoneInfo(known[name.lower()])
    in_city = [zone for zone in sorted(known) if zone.endswith(f"/{name.lower()}")]
    close = in_city or difflib.get_close_matches(name.lower(), known, 1) or ["europe/berlin"]
    advice = f"Try a name such as {known[close[0]]}" if close[0] in known else "This host needs the package tzdata"
    raise ValueError(f"there is no time zone {name!r}. {advice}")
