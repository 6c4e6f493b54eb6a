"""Sends requests to workers and brings tokens back. They resume elsewhere if theirs dies, leaves or is too busy."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import partial

from batonserve.errors import RequestError
from batonserve.messages import (
    Assign,
    Cancel,
    Donor,
    Drain,
    Inspect,
    Output,
    Pong,
    Recall,
    Record,
    Reload,
    Resume,
    Role,
    Stay,
    WorkerReport,
)
from batonserve.router.attempt import Attempt, Ending
from batonserve.router.background import BackgroundTasks
from batonserve.router.contact import TICK_SECONDS, Contact
from batonserve.router.fleet import Fleet
from batonserve.router.journey import MAX_MOVES, Journey
from batonserve.router.lines import Dial
from batonserve.router.placement import Needs, choose_moves
from batonserve.router.registry import HEARTBEAT_SECONDS
from batonserve.router.triage import Test, Triage
from batonserve.router.weights_pin import WeightsPin

WORKER_WAIT_SECONDS = 300.0
"""How long a request waits while no worker could take it, unless told otherwise. A large model loads in less."""
_INSPECTION_SECONDS = 60
_MOVES_A_TICK = 8
"""From a worker that has turned to prefill. Reports lag, so more could all be sent to the same room."""
_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, fleet: Fleet, dial: Dial, max_waiting_time: float | None = None, tasks: BackgroundTasks | None = None
    ) -> None:
        """Needs a running event loop. `tasks` are the whole ingress's."""
        self.fleet = fleet
        self.triage = Triage(fleet.policy.cache)
        self._dial = dial
        self._patience = max_waiting_time or WORKER_WAIT_SECONDS
        self._contacts: dict[str, Contact] = {}
        self._pins = set[WeightsPin]()
        self._trial = asyncio.Lock()
        self.tasks = tasks or BackgroundTasks()
        self.tasks.start(self._beat())
        self.tasks.start(self._tick())

    def close(self) -> None:
        self.tasks.cancel()
        while self._contacts:
            self._contacts.popitem()[1].close()

    @contextlib.contextmanager
    def pin_weights(self) -> Iterator[WeightsPin]:
        """For the answers of one reply. A change of the cluster's weights waits until the context has ended."""
        pin = WeightsPin()
        self._pins.add(pin)
        try:
            yield pin
        finally:
            self._pins.remove(pin)

    async def generate(
        self, record: Record, on_attempt: Callable[[Attempt], None] = lambda _: None, pin: WeightsPin | None = None
    ) -> AsyncGenerator[list[Output], None]:
        """Yield tokens up to the one that finishes the request, adding them to `record`. Closing cancels the work."""
        with contextlib.nullcontext(pin) if pin else self.pin_weights() as pin:
            journey = Journey(record, pin)
            last = None
            while True:
                giver = last if last and last.successor else None
                attempt = last.successor if last and last.successor else await self._place(journey, last)
                worker = attempt.worker
                on_trial = bool(attempt.on_proof)
                contact = self._start(attempt, giver)
                pin.attempt_began(worker)
                try:
                    on_attempt(attempt)
                    while outputs := await attempt.take():
                        self._dismiss(giver)
                        giver = None
                        failure = outputs[-1].error
                        if tokens := outputs[:-1] if failure else outputs:
                            pin.token_came(worker)
                            journey.take(tokens)
                            yield tokens
                        if failure:
                            raise failure.as_error()
                except BaseException:
                    contact.end(attempt, Ending.DROPPED)
                    self._dismiss(attempt if attempt.successor else None)
                    raise
                finally:
                    self._dismiss(giver)
                    pin.attempt_ended()
                match (last := attempt).ending:
                    case Ending.FINISHED:
                        return
                    case Ending.DIED:
                        journey.died(on_trial)
                    case Ending.REFUSED:
                        _log.warning("%s refused a request", worker.id)  # its reason may quote the request
                        journey.refused(worker.id, attempt.refusal)
                    case Ending.RECALLED:
                        journey.moves += 1

    async def find(self, worker: str) -> WorkerReport:
        await self.fleet.refresh()
        if worker not in self.fleet.known or worker in self.fleet.lost:
            raise RequestError(f"There is no worker {worker!r:.80}.", status=404, code="worker_not_found")
        return self.fleet.known[worker].report

    async def drain(self, worker: str, draining: bool) -> WorkerReport:
        """Have a worker give up its requests and take no more, or take some again. Returns once it has heard."""
        contact = self._contact(await self.find(worker))
        if draining and not any(m.report.state == "ready" and m.report.id != worker for m in self.fleet.members):
            raise RequestError(f"{worker} is the last worker that takes requests.", status=409)
        for _ in range(int(contact.report.patience_seconds / TICK_SECONDS)):
            contact.send(Drain(draining))
            contact.probe()
            await asyncio.sleep(TICK_SECONDS)
            if (contact.report.state != "ready") == draining:
                return contact.report
        raise RequestError(f"{worker} is still {contact.report.state}: it is silent, or is being stopped.", status=503)

    def tell(self, worker: WorkerReport, message: Assign | Reload) -> None:
        """Its report tells whether it has heard."""
        self._contact(worker).send(message)

    async def inspect(self, worker: WorkerReport, folder: str, digest: str | None = None) -> str | None:
        """Why it could not load the weights there, which with a `digest` are an adapter's."""
        (contact := self._contact(worker)).verdicts.pop(folder, None)
        for _ in range(int(_INSPECTION_SECONDS / TICK_SECONDS)):
            contact.send(Inspect(folder, digest))
            await asyncio.sleep(TICK_SECONDS)
            if folder in contact.verdicts or worker.id in self.fleet.lost:
                break
        return contact.verdicts.pop(folder, "It did not answer.")

    def older_answers(self) -> int:
        """The replies that are under way on other weights than new requests get."""
        return sum(pin.worker.weights_serial != self.fleet.weights_serial for pin in self._pins if pin.worker)

    def heard(self, contact: Contact, pong: Pong) -> None:
        self.fleet.hear(pong.report, pong.fingerprint)
        if pong.report.state != "ready":
            for attempt in contact.attempts.values():
                self._relocate(contact, attempt, for_room=False)
        elif pong.report.role == "prefill":  # prompts would hold up the answers that it was given before
            stayers = (a for a in contact.attempts.values() if a.journey.moves < MAX_MOVES and not a.journey.deaths)
            for attempt in itertools.islice(stayers, _MOVES_A_TICK):
                self._relocate(contact, attempt, for_room=True)

    def shed(self, contact: Contact, attempt: Attempt) -> None:
        self._relocate(contact, attempt, for_room=True)

    def lost(self, contact: Contact, cause: str) -> None:
        worker = contact.report.id
        if worker not in self.fleet.lost and contact.report.state == "ready":
            _log.warning(
                "Lost %s, because %s. Requests that resume elsewhere: %d", worker, cause, len(contact.attempts)
            )
        self._contacts.pop(worker).close()
        self.fleet.lose(worker)

    async def _place(self, journey: Journey, last: Attempt | None) -> Attempt:
        """Wait for a worker, and a suspect for its turn too."""
        if not last and (timely := await self.triage.admit(journey, partial(self._try, journey, journey.needs()))):
            return timely
        leaving = last.recalled_from if last and last.ending is Ending.RECALLED else None
        waited = 0.0
        while True:
            for needs in [journey.needs(leaving)] * bool(leaving) + [journey.needs()]:
                if attempt := await (self._try_alone if journey.suspect else self._try)(journey, needs):
                    return attempt
            while True:
                if journey.refusals or waited >= self._patience:
                    raise journey.unserved(self._patience)
                await asyncio.sleep(TICK_SECONDS)
                waited += TICK_SECONDS
                if self.fleet.offers(journey.needs()):
                    break

    async def _try(self, journey: Journey, needs: Needs, test: Test = bool) -> Attempt | None:
        placement = await self.fleet.place(name := secrets.token_hex(8), journey.record, needs, test)
        if not placement:
            return None
        attempt = Attempt(name, journey, placement)
        # Another answer of its reply may have begun on other weights meanwhile.
        return attempt if journey.pin.admits(attempt.worker) else None

    async def _try_alone(self, journey: Journey, needs: Needs) -> Attempt | None:
        await self._trial.acquire()
        attempt = None
        try:
            attempt = await self._try(journey, needs)
        finally:
            if attempt:
                attempt.on_proof = self._trial.release
            else:
                self._trial.release()
        return attempt

    def _start(self, attempt: Attempt, giver: Attempt | None) -> Contact:
        placement, record, donor = attempt.placement, attempt.journey.record, attempt.placement.donor
        if giver:
            donor = Donor(giver.placement.decode.member.report.address, len(record.tokens) - 1, giver.id)
        contact = self._contact(placement.decode.member.report)
        source = placement.prefill.member.report.address if placement.prefill else None
        contact.start(attempt, Resume(attempt.id, record, source, donor, attempt.worker.model_fingerprint))
        return contact

    def _dismiss(self, giver: Attempt | None) -> None:
        """End an attempt that has migrated, in case nobody came for it."""
        if giver and (contact := self._contacts.get(giver.placement.decode.member.report.id)):
            contact.send(Cancel(giver.id))

    def _relocate(self, contact: Contact, attempt: Attempt, for_room: bool) -> None:
        """Its tokens flow on while a place is sought, and if there is none. So even its first may yet come."""
        journey = attempt.journey
        needs = journey.needs(contact.report.id, like=contact.report)
        needs = dataclasses.replace(needs, undivided=needs.undivided or bool(attempt.received), room=for_room)

        async def move() -> None:
            allowed = self.fleet.offers(needs) and not (for_room and journey.moves >= MAX_MOVES)
            successor = await self._try(journey, needs) if allowed else None
            attempt.relocating = False
            if successor and not attempt.ending:
                attempt.successor, journey.moves = successor, journey.moves + for_room
                contact.end(attempt, Ending.MIGRATED)
            elif for_room:
                contact.send(Stay(attempt.id))

        if not attempt.relocating:
            attempt.relocating = True
            self.tasks.start(move())

    async def _beat(self) -> None:
        """Every worker has a line, so that a death is noticed before a request is sent after it."""
        while True:
            await self.fleet.refresh()
            self.fleet.age()
            for worker in [name for name, c in self._contacts.items() if not (c.attempts or name in self.fleet.known)]:
                self._contacts.pop(worker).close()
            for member in self.fleet.known.values():
                self._contact(member.report)
            self._recall()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for worker, contact in list(self._contacts.items()):
                contact.tick(wanted=not self.fleet.is_listed(worker))

    def _recall(self) -> None:
        """Ask for the requests that should move. The newest of a priority go first, since they would wait longest."""
        moves: list[tuple[str, Role]] = []
        stalled: dict[str, Attempt] = {}
        ready = {member.report.id for member in self.fleet.members if member.report.state == "ready"}
        everything = {name: a for contact in self._contacts.values() for name, a in reversed(contact.attempts.items())}
        for name, attempt in everything.items():
            attempt.silent_beats += 1
            if not attempt.received and (source := attempt.placement.prefill) and source.member.report.id not in ready:
                moves.append((name, "prefill"))
            elif attempt.journey.moves < MAX_MOVES and attempt.silent_beats > 1:
                stalled[name] = attempt
        ordered = sorted(stalled.values(), key=lambda attempt: attempt.journey.record.params.priority)
        moves += choose_moves(self.fleet.members, [(a.id, a.placement) for a in ordered], self.fleet.policy)
        for name, queue in moves:
            attempt = everything[name]
            attempt.recalled_from = getattr(attempt.placement, queue).member.report.id
            self._contacts[attempt.placement.decode.member.report.id].send(Recall(name, queue))

    def _contact(self, worker: WorkerReport) -> Contact:
        if worker.id not in self._contacts:
            self._contacts[worker.id] = Contact(worker, self._dial, self)
        return self._contacts[worker.id]
