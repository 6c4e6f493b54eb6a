"""The settings that may change while a cluster runs: each deployment's bounds, schedule, objectives and delays."""

import difflib
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from batonserve.errors import BatonError
from batonserve.messages import Objectives
from batonserve.schedule import Schedule, most_at_once, read_peaks, read_zone

Deployment = Literal["prefill", "decode", "ingress"]
DEPLOYMENTS: tuple[Deployment, ...] = ("prefill", "decode", "ingress")
Counts = dict[Deployment, int]
MOST_REPLICAS = 1024
PREFILL_ALLOWANCE = 3
"""A prompt that takes long to compute is allowed so many times that."""


class _Live(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would take true for 1, and would not take the word none."""
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, str, str | None):
            raise ValueError("it must be a number")
        if isinstance(value, str) and value.strip().lower() in ("none", "null"):
            return None
        return value


class Bounds(_Live):
    """A deployment autoscales if its bounds differ."""

    min_replicas: int = Field(default=1, ge=1, le=MOST_REPLICAS)
    max_replicas: int = Field(default=1, ge=1, le=MOST_REPLICAS)
    upscale_delay_s: float = Field(default=2, ge=0, le=3600)
    downscale_delay_s: float = Field(default=600, ge=0, le=3600)
    schedule: str | None = Field(default=None, max_length=2000)
    """Known peaks, for each of which the minimum is higher."""

    @field_validator("schedule")
    @classmethod
    def _readable(cls, text: str | None) -> str | None:
        return text if text and read_peaks(text) else None

    def clamp(self, count: int) -> int:
        return max(self.min_replicas, min(count, self.max_replicas))


class PrefillScaling(Bounds):
    min_replicas: int = Field(default=1, ge=0, le=MOST_REPLICAS)
    max_replicas: int = Field(default=1, ge=0, le=MOST_REPLICAS)
    first_token_ms: float = Field(default=500, ge=1, le=3.6e6)


class DecodeScaling(Bounds):
    inter_token_ms: float = Field(default=50, ge=1, le=3.6e6)
    kv_pressure: float = Field(default=0.85, ge=0.01, le=1)


class IngressScaling(Bounds):
    streams: int = Field(default=512, ge=1, le=10**6)


class Scaling(_Live):
    prefill: PrefillScaling = PrefillScaling()
    decode: DecodeScaling = DecodeScaling()
    ingress: IngressScaling = IngressScaling()
    gpu_budget: int | None = Field(default=None, ge=1, le=2 * MOST_REPLICAS)
    """Workers of both roles together."""
    strict_pools: bool = False
    """Whether each worker does only its role's part. Otherwise a role is a preference."""
    time_zone: str = Field(default="UTC", max_length=64)
    """Of the schedules."""
    reserve: float | None = Field(default=None, ge=0, le=1)
    """The share of each pool's peak that is kept, in place of the headroom that the autoscaler would choose."""
    reserve_s: float = Field(default=8 * 86400, ge=0, le=31 * 86400)
    """How long peaks are remembered. The default spans a weekly one."""
    defer_s: float = Field(default=5, ge=0, le=3600)
    """How long a request that would be late anyway may give way to those that need not be."""

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        return str(read_zone(name.strip()))

    @classmethod
    def around(cls, counts: Mapping[Deployment, int], changes: object) -> "Scaling":
        """Fixed at these counts, but for the `changes`. A bound that is left out gives way to one that is given."""
        given = {key: value for key, value in flatten(changes).items() if value is not None}
        for name, count in counts.items():
            least, most = f"{name}.min_replicas", f"{name}.max_replicas"
            asked = [_whole(given[key]) for key in (least, most) if key in given]
            given = {least: min([count, *asked]), most: max([count, *asked])} | given
        return cls().edited(given)

    @property
    def most_workers(self) -> int:
        return min(self.prefill.max_replicas + self.decode.max_replicas, self.gpu_budget or 2 * MOST_REPLICAS)

    def bounds(self, deployment: Deployment) -> Bounds:
        found: Bounds = getattr(self, deployment)
        return found

    def schedule(self, deployment: Deployment) -> Schedule:
        return Schedule(read_peaks(self.bounds(deployment).schedule or ""), read_zone(self.time_zone))

    def within(self, counts: Mapping[Deployment, int]) -> dict[Deployment, int]:
        """The nearest counts that the bounds and the budget allow."""
        fitted = {name: self.bounds(name).clamp(counts[name]) for name in DEPLOYMENTS}
        while fitted["prefill"] + fitted["decode"] > self.most_workers:
            spare = [role for role in DEPLOYMENTS[:2] if fitted[role] > self.bounds(role).min_replicas]
            fitted[max(spare, key=lambda role: fitted[role] / max(counts[role], 1))] -= 1
        return fitted

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    def edited(self, changes: object) -> "Scaling":
        values, known = self.model_dump(), self.flat()
        for key, value in flatten(changes).items():
            if key not in known:
                close = difflib.get_close_matches(key[:80], known, 1)
                raise BatonError(f"There is no live setting {key!r:.80}." + "".join(f" Try {c!r}." for c in close))
            group, _, name = key.rpartition(".")
            (values[group] if group else values)[name] = value
        try:
            scaling = Scaling(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ")
            raise BatonError(f"{'.'.join(map(str, problem['loc']))}: {cause}.") from None
        scaling._check()
        return scaling

    def first_token_limit(self, prefill_seconds: float) -> float:
        return max(self.prefill.first_token_ms / 1e3, PREFILL_ALLOWANCE * prefill_seconds)

    def objectives(self, prefill_seconds: float) -> Objectives:
        """Of a request whose prompt alone takes so long."""
        first_token = self.first_token_limit(prefill_seconds)
        return Objectives(first_token, self.first_token_limit(0), self.decode.inter_token_ms / 1e3, self.defer_s)

    def _check(self) -> None:
        for name in DEPLOYMENTS:
            least, most = self.bounds(name).min_replicas, self.bounds(name).max_replicas
            if least > most:
                raise BatonError(f"{name}.min_replicas is {least}, which is above {name}.max_replicas, {most}.")
            peak = self.schedule(name).highest
            if peak > most:
                raise BatonError(f"{name}.schedule asks for {peak}, which is above {name}.max_replicas, {most}.")
        least = self.prefill.min_replicas + self.decode.min_replicas
        if self.gpu_budget and least > self.gpu_budget:
            raise BatonError(f"The pools' minimums come to {least} workers, and gpu_budget is {self.gpu_budget}.")
        if self.gpu_budget and (self.prefill.schedule or self.decode.schedule):
            pools = [(self.bounds(role).min_replicas, self.schedule(role).peaks) for role in DEPLOYMENTS[:2]]
            peak = most_at_once(*pools)
            if peak > self.gpu_budget:
                raise BatonError(f"The schedules come to {peak} workers at once, and gpu_budget is {self.gpu_budget}.")


def flatten(changes: object, group: str = "") -> dict[str, Any]:
    """Keys may be nested or dotted, with dashes, in any case."""
    if not isinstance(changes, Mapping):
        raise BatonError('Live settings are a mapping, such as {"decode": {"max_replicas": 4}}.')
    flat: dict[str, Any] = {}
    for key, value in changes.items():
        name = group + str(key).strip().lower().replace("-", "_")
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) and not group else {name: value}
    return flat


def _whole(value: Any) -> int:
    """What is no count is left for the validation to name."""
    return min(int(value), MOST_REPLICAS) if str(value).isdecimal() and len(str(value)) < 10 else 1
