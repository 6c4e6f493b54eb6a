"""The two documents that ingresses keep in the registry, and put back if it loses them."""

from typing import Any, ClassVar, Self, TypeVar

import msgspec

from batonserve.errors import BatonError
from batonserve.messages import Adapter, Reload, Role
from batonserve.router.control.load_history import History
from batonserve.router.control.role_assignment import other
from batonserve.router.registry.interface import Registry, RegistryError
from batonserve.scaling import DEPLOYMENTS, Counts, Scaling

_DEFAULTS_OF_VERSION_1 = {"defer_s": 0, "reserve": 0, "reserve_s": 3600} | {
    f"{name}.downscale_delay_s": 60 for name in DEPLOYMENTS
}
"""Those that differ now."""


class _Document(msgspec.Struct, frozen=True, kw_only=True):
    STORED_AS: ClassVar[str]
    """Its name in the registry."""
    VERSION: ClassVar[int]
    version: int = 1
    revision: int = 0

    def migrated(self) -> Self:
        """From an earlier version."""
        return self


class DesiredState(_Document, frozen=True, kw_only=True):
    """What operators have asked for."""

    STORED_AS = "goal"
    VERSION = 2

    version: int = VERSION
    settings: dict[str, Any]
    declared: dict[str, Any]
    """What the flags or the Serve config said when they were last read."""
    moves: dict[str, tuple[Role, int]] = {}
    """Workers that were named for a role, each with the revision that asked for it."""
    cause: str = ""
    weights: dict[str, Reload] = {}
    """By the model that was started, since a topic may outlive it."""
    adapters: dict[str, dict[str, Adapter | None]] = {}
    """By model and name. None unloads one that the settings name."""

    @property
    def scaling(self) -> Scaling:
        return Scaling().edited(self.settings)

    def weights_of(self, model: str) -> Reload:
        return self.weights.get(model, Reload())

    def moves_after(self, revision: int) -> dict[str, Role]:
        """The workers that were named for a role in later revisions."""
        return {worker: role for worker, (role, asked_in) in self.moves.items() if asked_in > revision}

    def with_scaling(self, scaling: Scaling, editor: str) -> "DesiredState":
        changes = dict.fromkeys(_spell(key, scaling) for key in _differences(scaling.flat(), self.settings))
        return self._next(scaling, f"{editor} set {', '.join(changes) or 'nothing'}")

    def with_weights(self, model: str, weights: Reload, cause: str) -> "DesiredState":
        return self._next(self.scaling, cause, weights={model: weights})

    def with_adapters(self, model: str, adapters: dict[str, Adapter | None], cause: str) -> "DesiredState":
        return self._next(self.scaling, cause, adapters={model: adapters})

    def with_move(self, worker: str, role: Role, targets: "ReplicaTargets") -> "DesiredState":
        """A pool of a fixed size gets the new size. One that autoscales must have room for it."""
        scaling = self.scaling
        changes = {}
        for pool, step in ((role, 1), (other(role), -1)):
            bounds = scaling.bounds(pool)
            count = targets.wanted[pool] + step
            if bounds.min_replicas == bounds.max_replicas:
                size = bounds.min_replicas + step
                changes[pool] = {"min_replicas": size, "max_replicas": size}
            elif bounds.clamp(count) != count:
                raise BatonError(f"That would take {pool} to {count} workers, which is outside its bounds.")
        moves = {name: self.moves[name] for name in self.moves_after(targets.desired_revision)}
        moves[worker] = (role, self.revision + 1)
        return self._next(scaling.edited(changes), f"An operator moved {worker} to {role}", moves=moves)

    def redeclared(self, declared: Scaling) -> "DesiredState":
        """Only what has changed in the config overrides an operator's edits, unless the two cannot stand together."""
        config = declared.flat()
        if config == self.declared:
            return self
        try:
            scaling = self.scaling.edited(_differences(config, self.declared))
        except BatonError:
            scaling = declared
        return msgspec.structs.replace(self.with_scaling(scaling, "The config"), declared=config)

    def migrated(self) -> Self:
        """Version 1 stored every default. Those that have changed take their new values, and operators' edits stay."""
        defaults = Scaling().flat()
        settings = defaults | self.settings
        declared = defaults | self.declared
        for key, old in _DEFAULTS_OF_VERSION_1.items():
            if declared[key] == old:
                declared[key] = defaults[key]
                is_in_use = key == "reserve_s" and settings["reserve"]  # a chosen reserve keeps its time
                if settings[key] == old and not is_in_use:
                    settings[key] = defaults[key]
        return msgspec.structs.replace(self, version=self.VERSION, settings=settings, declared=declared)

    def _next(self, scaling: Scaling, cause: str, **fields: Any) -> "DesiredState":
        return msgspec.structs.replace(self, revision=self.revision + 1, settings=scaling.flat(), cause=cause, **fields)


def _spell(key: str, scaling: Scaling) -> str:
    """A setting's new value. A deployment's two bounds are spelled together."""
    settings = scaling.flat()
    deployment, _, name = key.partition(".")
    if name not in ("min_replicas", "max_replicas"):
        value = settings[key]
        return f"{key} to {value:g}" if isinstance(value, float) else f"{key} to {msgspec.json.encode(value).decode()}"
    least = settings[f"{deployment}.min_replicas"]
    most = settings[f"{deployment}.max_replicas"]
    return f"{deployment} to {least}" if least == most else f"{deployment} to autoscale from {least} to {most}"


def _differences(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in new.items() if old.get(key) != value}


class Decision(msgspec.Struct, frozen=True):
    time: float
    """Unix time."""
    wanted: Counts
    reason: str


class ReplicaTargets(_Document, frozen=True, kw_only=True):
    """What the leading ingress has made of the desired state and the load."""

    STORED_AS = "orders"
    VERSION = 1

    wanted: Counts
    desired_revision: int = msgspec.field(default=0, name="goal")
    """The last revision of the desired state that it has taken in."""
    decisions: tuple[Decision, ...] = ()
    history: History = History()


Document = TypeVar("Document", DesiredState, ReplicaTargets)


async def agree(registry: Registry, ours: Document) -> Document:
    """The later of ours and the registry's, which then has it too."""
    stored = await registry.agree(ours.STORED_AS, ours.revision, msgspec.json.encode(ours))
    return _decode(stored, type(ours))


async def read_chosen_weights(registry: Registry, model: str) -> Reload | None:
    """For a worker that is starting. None if the registry cannot tell: the leading ingress then tells it later."""
    try:
        stored = await registry.read(DesiredState.STORED_AS)
        return _decode(stored, DesiredState).weights_of(model) if stored else None
    except RegistryError:
        return None


def _decode(stored: bytes, kind: type[Document]) -> Document:
    name = kind.STORED_AS
    try:
        version = msgspec.json.decode(stored, type=_Document).version
        if not 1 <= version <= kind.VERSION:
            raise RegistryError(f"its {name} has version {version}, and this release reads up to {kind.VERSION}")
        document = msgspec.json.decode(stored, type=kind)
        return document.migrated() if version < kind.VERSION else document
    except msgspec.DecodeError as error:
        raise RegistryError(f"its {name} cannot be read: {error}") from None
