"""The caller's side: checks every location, joins the source to the targets, and gathers the report.

The targets form a chain, in which each relays to the next. A round settles at least its first target, and those
that it leaves unsettled form the next chain, so no target's failure is another's.
"""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from tensorway.errors import TensorwayError, UsageError
from tensorway.sync import agent, messages, places, sender
from tensorway.sync.channel import Channel, PeerFailedError
from tensorway.sync.errors import LostError, SamePlaceError, SyncError, printable
from tensorway.sync.locations import Location
from tensorway.sync.messages import MAX_NAMED, Beat, Done, Hop, Message, Open, Opened, Options, Outcome, Place
from tensorway.sync.report import Report, TargetReport
from tensorway.sync.source import Source

# Each kind can reach those after it.
_CHAIN_ORDER = ("local", "ssh", "node")

Start = Callable[[Open], tuple[Channel, Message]]


class _Goal:
    """A target, and how far it has come."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.place = Place(b"", b"", [], [])
        self.channel: Channel | None = None
        self.outcome = Outcome(complete=False)
        self.relayed_by: str | None = None

    def hop(self) -> Hop:
        text = self.place.path if self.location.kind == "local" else os.fsencode(self.location.text)
        return Hop(text, self.place.host, self.place.path)

    def open(self, options: Options) -> None:
        try:
            request = Open("target", self.location.path, options)
            self.channel, answer = agent.start_session(self.location, request, interactive=True)
            if not isinstance(answer, Opened):
                raise self.channel.violation("no answer to Open")
            self.place = answer.place
        except TensorwayError as error:
            self.hang_up()
            self.outcome.error = str(error)

    def hang_up(self) -> None:
        channel, self.channel = self.channel, None
        if channel:
            channel.close()

    def add(self, outcome: Outcome) -> None:
        """Counts one more round."""
        outcome.files_sent += self.outcome.files_sent
        outcome.bytes_sent += self.outcome.bytes_sent
        outcome.bytes_reused += self.outcome.bytes_reused
        outcome.error = printable(outcome.error)
        self.outcome = outcome

    def report(self) -> TargetReport:
        outcome = self.outcome
        return TargetReport(
            target=self.location.text,
            ok=not outcome.error,
            error=outcome.error or None,
            relayed_by=self.relayed_by,
            files_sent=outcome.files_sent,
            files_unchanged=0 if outcome.error else max(outcome.files - outcome.files_sent, 0),
            files_deleted=outcome.files_deleted,
            bytes_sent=outcome.bytes_sent,
            bytes_reused=outcome.bytes_reused,
            would_send=sorted(map(os.fsdecode, outcome.would_send)),
            would_delete=sorted(map(os.fsdecode, outcome.would_delete)),
        )


def run(
    source: Location,
    targets: Sequence[Location],
    options: Options,
    *,
    meter: Beat | None = None,
    start_source: Start | None = None,
) -> Report:
    """Raises if the source cannot be used. `start_source` reaches a source over a transport of the caller's."""
    started = time.monotonic()
    goals = [_Goal(location) for location in targets]
    if options.max_bytes is not None:
        # So that too much is refused before anything changes.
        trial = _Job(source, goals, msgspec.structs.replace(options, dry_run=True), Beat(), start_source)
        trial.run()
        from tensorway.sync.receiver import too_large

        for goal in goals:
            size, error = goal.outcome.bytes_sent, goal.outcome.error
            if size > options.max_bytes:
                error = too_large(size, options.max_bytes)
            goal.outcome = Outcome(error=error, complete=False)
    job = _Job(source, goals, options, meter or Beat(), start_source)
    job.run()
    reports = [goal.report() for goal in goals]
    return Report(
        source=source.text,
        ok=all(report["ok"] for report in reports),
        dry_run=options.dry_run,
        seconds=round(time.monotonic() - started, 3),
        files_sent=job.files_sent,
        files_unchanged=sum(report["files_unchanged"] for report in reports),
        files_deleted=sum(report["files_deleted"] for report in reports),
        bytes_sent=job.bytes_sent,
        bytes_reused=sum(report["bytes_reused"] for report in reports),
        wire_bytes=job.wire_bytes,
        vanished=sorted(map(os.fsdecode, job.vanished))[:MAX_NAMED],
        skipped=sorted(map(os.fsdecode, job.skipped))[:MAX_NAMED],
        targets=reports,
    )


def check(report: Report) -> Report:
    """Raises unless every target has its data."""
    if report["ok"]:
        return report
    failed: dict[str | None, list[str]] = {}
    for target in report["targets"]:
        if not target["ok"]:
            failed.setdefault(target["error"], []).append(printable(os.fsencode(target["target"])))
    error = SyncError("\n       ".join(f"{', '.join(names)}: {reason}" for reason, names in failed.items()))
    error.report = report
    raise error


def remove(location: Location, options: Options) -> bool:
    channel, answer = agent.start_session(location, Open("remove", location.path, options), interactive=True)
    with channel:
        if not isinstance(answer, messages.Removed):
            raise channel.violation("no answer to Open")
        return answer.found


class _Job:
    def __init__(
        self, source: Location, goals: list[_Goal], options: Options, meter: Beat, start: Start | None
    ) -> None:
        self.files_sent = self.bytes_sent = self.wire_bytes = 0
        self.vanished: set[bytes] = set()
        self.skipped: set[bytes] = set()
        self._location, self._goals, self._options, self._meter = source, goals, options, meter
        self._start = start
        if not start and source.kind != "local":
            self._start = functools.partial(agent.start_session, source, interactive=True)

    def run(self) -> None:
        try:
            for number in itertools.count():
                if not self._unsettled():
                    return
                try:
                    self._run_round(is_first=number == 0)
                except TensorwayError as error:
                    if not any(goal.outcome.files for goal in self._goals):
                        raise
                    for goal in self._unsettled():
                        goal.outcome.error = str(error)
        finally:
            for goal in self._goals:
                goal.hang_up()

    def _unsettled(self) -> list[_Goal]:
        goals = [goal for goal in self._goals if not goal.outcome.complete and not goal.outcome.error]
        return sorted(goals, key=lambda goal: _CHAIN_ORDER.index(goal.location.kind))

    def _run_round(self, *, is_first: bool) -> None:
        source, opened = self._open_source()
        with source:
            if is_first:
                self._open_targets()
                self._check_overlaps(opened)
            chain = self._unsettled()
            for goal in chain[1:]:
                goal.hang_up()
            if self._options.dry_run:
                del chain[1:]
            if not chain:
                return
            head = chain[0]
            if head.channel is None:
                head.open(self._options)
            if head.channel is None:
                return
            try:
                done = self._join(source, chain)
            finally:
                head.hang_up()
        if not done.outcomes or not (done.outcomes[0].complete or done.outcomes[0].error):
            done.outcomes = [Outcome(error="It gave no result. Install the same release of Tensorway on both ends.")]
        self.files_sent += done.outcomes[0].files_sent
        self.bytes_sent += done.outcomes[0].bytes_sent
        self.wire_bytes += done.wire_bytes
        self.vanished.update(done.notes.vanished)
        self.skipped.update(done.notes.skipped)
        for relay, goal, outcome in zip([None, *chain], chain, done.outcomes, strict=False):
            if relay and outcome.files_sent:
                goal.relayed_by = relay.location.text
            goal.add(outcome)

    def _open_source(self) -> tuple[Source | Channel, Opened]:
        if not self._start:
            source = Source(self._location.path, self._options, None)
            return source, Opened(source.place, source.is_file)
        try:
            channel, answer = self._start(Open("source", self._location.path, self._options))
        except PeerFailedError as error:
            raise SyncError(f"{self._location}: {error}") from None
        if not isinstance(answer, Opened):
            channel.close()
            raise channel.violation("no answer to Open")
        channel.meter = self._meter
        return channel, answer

    def _open_targets(self) -> None:
        goals = self._unsettled()
        # Logins that may ask for a password take turns at the terminal.
        in_turn = [goal for goal in goals if len(goals) == 1 or (goal.location.kind == "ssh" and os.isatty(0))]
        threads = [
            threading.Thread(target=goal.open, args=(self._options,), daemon=True)
            for goal in goals
            if goal not in in_turn
        ]
        for thread in threads:
            thread.start()
        for goal in in_turn:
            goal.open(self._options)
        for thread in threads:
            thread.join()

    def _check_overlaps(self, source: Opened) -> None:
        goals, overlap = self._unsettled(), places.is_directly_in if source.is_file else places.overlap
        for goal in goals:
            if places.holds(source.place, goal.place) and places.holds(goal.place, source.place):
                raise SamePlaceError(f"{self._location} and {goal.location} overlap: they are one folder. Choose two.")
        pairs = [(self._location, goal.location) for goal in goals if overlap(source.place, goal.place)]
        pairs += [
            (one.location, other.location)
            for one, other in itertools.combinations(goals, 2)
            if places.overlap(one.place, other.place)
        ]
        for one, other in pairs:
            raise UsageError(
                f"{one} and {other} overlap: one is the other, or lies inside it. Choose separate folders."
            )

    def _join(self, source: Source | Channel, chain: list[_Goal]) -> Done:
        """Runs the sync along the chain. Raises if the source fails."""
        head, options = chain[0], self._options
        route, all_places = [goal.hop() for goal in chain], [goal.place for goal in self._goals]
        order = messages.Receive(route[1:], relayed=False)
        assert head.channel
        if isinstance(source, Source):
            source.targets, head.channel.meter = all_places, self._meter
            try:
                head.channel.send(order)
                with agent.measuring(source, self._meter, options):
                    return sender.send(source, head.channel, dry_run=options.dry_run)
            except (LostError, PeerFailedError) as error:
                return Done([Outcome(error=str(error))], source.notes)
            except SyncError as error:
                head.channel.say_last(messages.Failed(str(error)))  # Returns once the target has tidied up.
                raise
        if head.location.kind == "local":
            from tensorway.sync.receiver import receive
            from tensorway.sync.target import Target

            source.send(messages.Send(all_places, []))
            reach = functools.partial(agent.reach, options=options, rights=agent.CALLER)
            done = receive(Target(head.location.path, options, None), source, options, order, reach)
            source.say_last(done)
            return done
        source.send(messages.Send(all_places, route))
        if (done := source.expect(Done)).outcomes:
            return done
        source.send(messages.Send(all_places, []))
        head.channel.send(order)
        return _carry(source, head.channel)


def _carry(source: Channel, target: Channel) -> Done:
    """Carries the messages between a source and a target that it cannot reach itself."""

    def forward() -> None:
        try:
            while True:
                message = source.receive()
                with contextlib.suppress(LostError):  # The other thread finds out why.
                    target.send(message, source.payload)
                    if not isinstance(message, messages.Finish):
                        continue
                return
        except SyncError as error:
            failures.append(error)
            target.interrupt()

    failures: list[SyncError] = []
    target.patient_writes = True
    thread = threading.Thread(target=forward, name="tensorway-sync-carry", daemon=True)
    thread.start()
    try:
        while not isinstance(message := target.receive(), Done):
            with contextlib.suppress(LostError):
                source.send(message)
        with contextlib.suppress(LostError):
            source.send(message)
        return message
    except SyncError as error:
        if failures:
            raise failures[0] from None
        return Done([Outcome(error=str(error))], messages.Notes())
    finally:
        source.interrupt()
        target.interrupt()
        thread.join()
