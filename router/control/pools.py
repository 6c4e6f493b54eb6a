"""The sets of replicas that are each sized as one. Unless pools are strict, all workers are one such set."""

from dataclasses import dataclass
from typing import Literal

from batonserve.messages import ROLES, Role
from batonserve.scaling import Bounds, Counts, Deployment, Scaling

PoolName = Literal["workers", "prefill", "decode", "ingress"]
_NOUNS = {"workers": "worker", "prefill": "prefill worker", "decode": "decode worker", "ingress": "ingress replica"}


@dataclass(frozen=True)
class Pool:
    name: PoolName
    deployments: tuple[Deployment, ...]
    scaling: Scaling

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(role for role in ROLES if role in self.deployments)

    @property
    def least(self) -> int:
        return sum(self.scaling.bounds(name).min_replicas for name in self.deployments)

    @property
    def most(self) -> int:
        most = sum(self.scaling.bounds(name).max_replicas for name in self.deployments)
        return min(most, self.scaling.most_workers) if self.roles else most

    @property
    def upscale_delay(self) -> float:
        return min(bounds.upscale_delay_s for bounds in self._free_bounds())

    @property
    def downscale_delay(self) -> float:
        return max(bounds.downscale_delay_s for bounds in self._free_bounds())

    @property
    def highest_scheduled(self) -> int:
        return self._with_minimums({name: self.scaling.schedule(name).highest for name in self.deployments})

    def size(self, counts: Counts) -> int:
        return sum(counts[name] for name in self.deployments)

    def scheduled(self, first: float, last: float) -> int:
        """The most that its schedules ask for between two times, which is 0 outside their peaks."""
        peaks = {name: self.scaling.schedule(name).most_between(first, last) for name in self.deployments}
        return self._with_minimums(peaks)

    def resized(self, counts: Counts, size: int) -> Counts:
        """The ratio stays as far as the bounds allow."""
        if len(self.deployments) == 1:
            return counts | {self.deployments[0]: size}
        prefill = self.scaling.prefill.clamp(round(size * counts["prefill"] / self.size(counts)))
        decode = self.scaling.decode.clamp(size - prefill)
        return counts | {"prefill": size - decode, "decode": decode}

    def spell(self, count: int) -> str:
        return f"{count} {_NOUNS[self.name]}{'' if count == 1 else 's'}"

    def _free_bounds(self) -> list[Bounds]:
        all_bounds = map(self.scaling.bounds, self.deployments)
        return [bounds for bounds in all_bounds if bounds.min_replicas < bounds.max_replicas]

    def _with_minimums(self, peaks: Counts) -> int:
        if not any(peaks.values()):
            return 0
        return min(sum(self.scaling.bounds(name).clamp(peak) for name, peak in peaks.items()), self.most)


def autoscaling_pools(scaling: Scaling) -> list[Pool]:
    pools = [Pool("workers", ROLES, scaling)]
    if scaling.strict_pools and scaling.prefill.max_replicas:
        pools = [Pool(role, (role,), scaling) for role in ROLES]
    pools.append(Pool("ingress", ("ingress",), scaling))
    return [pool for pool in pools if pool.least < pool.most]
