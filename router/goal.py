"""The two documents that ingresses keep in the registry, and put back if it loses them."""

from typing import Any, TypeVar

import msgspec

from batonserve.errors import BatonError
from batonserve.messages import Adapter, Reload, Role
from batonserve.router.registry import Registry, RegistryError
from batonserve.router.roles import Counts
from batonserve.scaling import Scaling

VERSION = 1


class _Document(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    revision: int = 0


class Goal(_Document, frozen=True, kw_only=True):
    """What operators have asked for."""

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

    def edited(self, scaling: Scaling, editor: str, **more: Any) -> "Goal":
        settings = scaling.flat()
        changes = ", ".join(f"{key} to {value}" for key, value in settings.items() if self.settings.get(key) != value)
        fields = {"revision": self.revision + 1, "settings": settings, "cause": f"{editor} set {changes or 'nothing'}"}
        return msgspec.structs.replace(self, **fields | more)

    def redeclared(self, declared: Scaling) -> "Goal":
        """Only what has changed in the config overrides an operator's edits, unless the two cannot stand together."""
        if (flat := declared.flat()) == self.declared:
            return self
        try:
            scaling = self.scaling.edited(
                {key: value for key, value in flat.items() if self.declared.get(key) != value}
            )
        except BatonError:
            scaling = declared
        return self.edited(scaling, "The config", declared=flat)


class Decision(msgspec.Struct, frozen=True):
    time: float
    """Unix time."""
    wanted: Counts
    reason: str


class Orders(_Document, frozen=True, kw_only=True):
    """What the leading ingress has made of the goal and the load."""

    wanted: Counts
    goal: int = 0
    """The last revision that it has taken in."""
    decisions: tuple[Decision, ...] = ()


Document = TypeVar("Document", Goal, Orders)


async def agree(registry: Registry, ours: Document) -> Document:
    """The later of ours and the registry's, which then has it too."""
    name = type(ours).__name__.lower()
    return _decode(await registry.agree(name, ours.revision, msgspec.json.encode(ours)), type(ours))


async def read_chosen_weights(registry: Registry, model: str) -> Reload | None:
    """For a worker that is starting. None if the registry cannot tell: the leading ingress then tells it later."""
    try:
        stored = await registry.read("goal")
        return _decode(stored, Goal).weights.get(model, Reload()) if stored else None
    except RegistryError:
        return None


def _decode(stored: bytes, kind: type[Document]) -> Document:
    name = kind.__name__.lower()
    try:
        if (version := msgspec.json.decode(stored, type=_Document).version) != VERSION:
            raise RegistryError(f"its {name} has version {version}, and this release reads version {VERSION}")
        return msgspec.json.decode(stored, type=kind)
    except msgspec.DecodeError as error:
        raise RegistryError(f"its {name} cannot be read: {error}") from None
