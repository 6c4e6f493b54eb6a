"""How schedules of known peaks are written, read and refused."""

from datetime import datetime

import pytest

from batonserve import BatonError
from batonserve.cluster.cli.admin_commands import read_changes
from batonserve.config_file import read_config
from batonserve.scaling import Scaling
from batonserve.settings import make_settings

ROOMY = Scaling().edited({"prefill.max_replicas": 9, "decode.max_replicas": 9})


def replicas(text, first, last=None, zone="UTC"):
    schedule = ROOMY.edited({"decode.schedule": text, "time_zone": zone}).schedule("decode")
    return schedule.most_between(*(datetime.fromisoformat(time).timestamp() for time in (first, last or first)))


@pytest.mark.parametrize(
    ("text", "time", "expected"),
    [  # 5 January 2026 is a Monday
        ("mon-fri 08:00-18:00 6", "2026-01-05 08:00Z", 6),
        ("mon-fri 08:00-18:00 6", "2026-01-05 07:59:59Z", 0),
        ("mon-fri 08:00-18:00 6", "2026-01-09 18:00Z", 0),
        ("mon-fri 08:00-18:00 6", "2026-01-10 12:00Z", 0),
        (" Monday \N{EN DASH} Tues , SAT  8:00 - 18:00  6 ;", "2026-01-10 12:00Z", 6),
        ("fri-mon 00:00-24:00 2", "2026-01-11 23:59:59Z", 2),
        ("fri-mon 00:00-24:00 2", "2026-01-06 00:00Z", 0),
        ("sun 22:00-02:00 3", "2026-01-05 01:00Z", 3),
        ("sun 22:00-02:00 3", "2026-01-04 01:00Z", 0),
        ("12:00-13:00 5\ndaily 09:00-17:00 2", "2026-01-07 12:30Z", 5),
    ],
)
def test_a_peak_holds_on_its_days_from_its_start_until_its_end(text, time, expected):
    assert replicas(text, time) == expected


def test_a_span_finds_the_peaks_that_it_touches():
    text = "tue 00:00-00:01 4"
    assert replicas(text, "2026-01-05 23:50Z", "2026-01-05 23:59Z") == 0
    assert replicas(text, "2026-01-05 23:50Z", "2026-01-06 00:10Z") == 4


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("mon 08:00-09:00 4", "2026-01-05 07:30Z", "2026-01-05 06:30Z"),
        ("mon 08:00-09:00 4", "2026-07-06 06:30Z", "2026-07-06 07:30Z"),
        ("sun 08:00-09:00 4", "2026-03-29 06:00Z", "2026-03-29 07:00Z"),  # the day is an hour short
        ("sun 02:10-02:50 4", "2026-03-29 01:30Z", "2026-03-29 02:00Z"),  # those times do not exist
        ("sun 02:10-02:50 4", "2026-10-25 00:30Z", "2026-10-25 00:00Z"),  # they come twice
        ("sun 02:10-02:50 4", "2026-10-25 01:30Z", "2026-10-25 02:00Z"),
    ],
)
def test_times_are_by_the_zones_clock(text, inside, outside):
    assert [replicas(text, time, zone="europe/berlin") for time in (inside, outside)] == [4, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decode.schedule": "mon 8-18 4"}, "decode.schedule: 'mon 8-18 4' is not days, times and replicas"),
        ({"decode.schedule": "mon 08:00-18:00 -4"}, "is not days, times and replicas"),
        ({"decode.schedule": "mo 08:00-18:00 4"}, "'mo' is not a day"),
        ({"decode.schedule": "mon- 08:00-18:00 4"}, "is not"),
        ({"decode.schedule": "08:60-18:00 4"}, "08:60 is not a time"),
        ({"decode.schedule": "08:00-24:01 4"}, "24:01 is not a time"),
        ({"decode.schedule": "08:00-08:00 4"}, "A whole day is 00:00-24:00"),
        ({"decode.schedule": "08:00-09:00 1;" * 33}, "it has 33 peaks, and may have 32"),
        ({"decode.schedule": " " * 2001}, "at most 2000 characters"),
        ({"decode.schedule": ["08:00-09:00 1"]}, "valid string"),
        ({"decode.schedule": "08:00-09:00 10"}, "asks for 10, which is above decode.max_replicas, 9"),
        ({"decode.schedule": "08:00-09:00 4", "gpu_budget": 4}, "come to 5 workers at once, and gpu_budget is 4"),
        ({"decode.schedule": "sun 23:00-01:00 4", "prefill.schedule": "mon 00:59-02:00 4", "gpu_budget": 7}, "to 8"),
        ({"time_zone": "Tokyo"}, "time_zone: there is no time zone 'Tokyo'. Try a name such as Asia/Tokyo"),
        ({"time_zone": "../UTC"}, "there is no time zone"),
        ({"time_zone": "localtime"}, "there is no time zone"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(changes, message):
    with pytest.raises(BatonError, match=message):
        ROOMY.edited(changes)


def test_peaks_at_different_times_share_a_budget():
    changes = {"decode.schedule": "08:00-09:00 4", "prefill.schedule": "09:00-10:00 4", "gpu_budget": 5}
    assert ROOMY.edited(changes).schedule("prefill").highest == 4


def test_the_flag_the_file_and_the_command_set_the_same(tmp_path):
    text = "mon-fri 08:00-18:00 3; sat 10:00-12:00 2"
    path = tmp_path / "baton.yaml"
    path.write_text(
        f"model: m\nscaling:\n  strict-pools: true\n  time_zone: Asia/Tokyo\n"
        f"  decode:\n    max_replicas: 3\n    schedule: {text}\n"
    )
    flag = f'{{"strict_pools": true, "time_zone": "Asia/Tokyo", "decode": {{"max_replicas": 3, "schedule": "{text}"}}}}'
    words = ["strict-pools", "true", f"decode.schedule={text}", "time_zone=asia/tokyo", "decode.max_replicas = 3"]
    edited = Scaling().edited(read_changes(words))
    assert edited == make_settings(**read_config(path)).live() == make_settings(model="m", scaling=flag).live()
    assert edited.strict_pools and edited.decode.schedule == text
    assert edited.edited(read_changes(["decode.schedule=none"])).decode.schedule is None
