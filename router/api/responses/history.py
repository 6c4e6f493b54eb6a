"""A request's whole conversation: its previous response's, then its own items, with references looked up."""

from dataclasses import dataclass, field

import msgspec

from batonserve.errors import RequestError
from batonserve.router.api.http import MAX_BODY_BYTES
from batonserve.router.api.responses.ids import item_id, response_id_of
from batonserve.router.api.responses.items import MAX_ITEMS, ItemReference
from batonserve.router.api.responses.requests import ResponsesRequest
from batonserve.router.api.responses.store import MAX_RESPONSE_BYTES, ResponseStore
from batonserve.router.text.request_body import Json

MAX_READ_BYTES = 2 * MAX_RESPONSE_BYTES
"""Of stored responses, for one request."""


@dataclass
class History:
    """What a request takes from the store."""

    previous: list[Json] = field(default_factory=list)
    referenced: dict[str, Json] = field(default_factory=dict)
    size: int = 0


async def load_history(request: ResponsesRequest, store: ResponseStore) -> History:
    history = History()
    if request.previous_response_id is not None:
        stored = await store.load(request.previous_response_id, "previous_response_id")
        if not stored:
            raise store.not_found("previous response", request.previous_response_id, "previous_response_id")
        history.previous = stored.conversation
        history.size = stored.size

    references = [item.id for item in request.input if isinstance(item, ItemReference)]
    wanted = set(references)
    if len(wanted) < len(references):
        raise RequestError("input refers to the same item twice.", "input")
    for reference in reversed(references):  # the latest response has the earlier ones' items too
        if reference in history.referenced:
            continue
        stored = await store.load(response_id_of(reference) or "", "input")
        if stored:
            history.referenced |= {item["id"]: item for item in stored.conversation if item["id"] in wanted}
            history.size += stored.size
        if reference not in history.referenced:
            raise store.not_found("item", reference, "input")
        if history.size > MAX_READ_BYTES:
            message = f"input refers to stored responses of more than {MAX_READ_BYTES} bytes. Send the items in full."
            raise RequestError(message, "input")
    return history


def conversation(request: ResponsesRequest, history: History, response_id: str) -> list[Json]:
    """Every item has an id of its own, by which a list is paged."""
    own = [history.referenced[item.id] if isinstance(item, ItemReference) else item.plain() for item in request.input]
    items = history.previous + own
    if len(items) > MAX_ITEMS:
        raise RequestError(f"The conversation has {len(items)} items, and the most is {MAX_ITEMS}.", "input")
    if history.size and len(msgspec.json.encode(items)) > MAX_BODY_BYTES:
        message = f"With what is stored, the conversation is larger than a body may be: {MAX_BODY_BYTES} bytes."
        raise RequestError(message, "input", 413)
    taken = set()
    for position, item in enumerate(items):
        if not item["id"] or item["id"] in taken:
            items[position] = item | {"id": item_id(response_id, item["type"], position)}
        taken.add(items[position]["id"])
    return items
