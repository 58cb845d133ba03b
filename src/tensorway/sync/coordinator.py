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
from collections.abc import Callable, Iterable, Sequence

import msgspec

from tensorway.errors import TensorwayError, UsageError
from tensorway.sync import agent
from tensorway.sync.errors import LostError, SamePlaceError, SyncError, home_refused, printable
from tensorway.sync.fs import places
from tensorway.sync.fs.places import Place
from tensorway.sync.locations import Location
from tensorway.sync.options import check_patterns
from tensorway.sync.protocol import messages
from tensorway.sync.protocol.connection import Connection, Kind, PeerFailedError
from tensorway.sync.protocol.messages import MAX_NAMED, Done, Heartbeat, Hop, Message, Open, Opened, Options, Outcome
from tensorway.sync.report import Report, TargetReport
from tensorway.sync.send import sender
from tensorway.sync.send.source import Source

# Each kind can reach those after it.
_CHAIN_ORDER = ("local", "ssh", "node")

Start = Callable[[Open], tuple[Connection, Message]]


class _TargetState:
    """A target, and how far it has come."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.place = Place(b"", b"", [], [])
        self.connection: Connection | None = None
        self.outcome = Outcome(complete=False)
        self.relayed_by: str | None = None

    def hop(self) -> Hop:
        text = self.place.path if self.location.kind == "local" else os.fsencode(self.location.text)
        return Hop(text, self.place.host, self.place.path)

    def open(self, options: Options) -> None:
        try:
            request = Open("target", self.location.path, options)
            self.connection, answer = _expect(Opened, *agent.start_session(self.location, request, interactive=True))
            self.place = answer.place
            if options.delete and self.location.kind == "ssh" and messages.GUARDS_HOME not in answer.capabilities:
                self._guard_home(options)
        except TensorwayError as error:
            self.hang_up()
            self.outcome.error = str(error)

    def _guard_home(self, options: Options) -> None:
        """The first release would empty it."""
        request = Open("target", b"~", msgspec.structs.replace(options, delete=False, atomic=False))
        connection, home = agent.start_session(self.location, request, interactive=True)
        connection.close()
        if isinstance(home, Opened) and places.holds(self.place, home.place):
            raise home_refused(self.location.path)

    def hang_up(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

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
    progress: Heartbeat | None = None,
    start_source: Start | None = None,
) -> Report:
    """Raises if the source cannot be used. `start_source` reaches a source over a transport of the caller's."""
    started = time.monotonic()
    check_patterns(options.exclude, [source, *targets])
    states = [_TargetState(location) for location in targets]
    if options.max_bytes is not None:
        # So that too much is refused before anything changes.
        sizes_only = msgspec.structs.replace(options, dry_run=True, opens_files=False)
        _Rounds(source, states, sizes_only, Heartbeat(), start_source).run()
        from tensorway.sync.receive.receiver import too_large

        for state in states:
            size, error = state.outcome.bytes_sent, state.outcome.error
            if size > options.max_bytes:
                error = too_large(size, options.max_bytes)
            state.outcome = Outcome(error=error, complete=False)
    job = _Rounds(source, states, options, progress or Heartbeat(), start_source)
    job.run()
    reports = [state.report() for state in states]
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
        vanished=_names(notes.vanished for notes in job.notes),
        skipped=_names(notes.skipped for notes in job.notes),
        followed=_names(notes.followed for notes in job.notes),
        open_for_writing=_names(notes.open_for_writing for notes in job.notes),
        targets=reports,
    )


def _names(lists: Iterable[list[bytes]]) -> list[str]:
    return sorted({os.fsdecode(name) for names in lists for name in names})[:MAX_NAMED]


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
    request = Open("remove", location.path, options)
    connection, answer = _expect(messages.Removed, *agent.start_session(location, request, interactive=True))
    connection.close()
    return answer.found


def _expect(kind: type[Kind], connection: Connection, answer: Message) -> tuple[Connection, Kind]:
    if not isinstance(answer, kind):
        connection.close()
        raise connection.violation("no answer to Open")
    return connection, answer


class _Rounds:
    def __init__(
        self, source: Location, states: list[_TargetState], options: Options, progress: Heartbeat, start: Start | None
    ) -> None:
        self.files_sent = self.bytes_sent = self.wire_bytes = 0
        self.notes: list[messages.Notes] = []  # of each round
        self._location, self._states, self._options, self._progress = source, states, options, progress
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
                    if not any(state.outcome.files for state in self._states):
                        raise
                    for state in self._unsettled():
                        state.outcome.error = str(error)
        finally:
            for state in self._states:
                state.hang_up()

    def _unsettled(self) -> list[_TargetState]:
        states = [state for state in self._states if not state.outcome.complete and not state.outcome.error]
        return sorted(states, key=lambda state: _CHAIN_ORDER.index(state.location.kind))

    def _run_round(self, *, is_first: bool) -> None:
        source, opened = self._open_source()
        with source:
            if is_first:
                self._open_targets()
                self._check_overlaps(opened)
            chain = self._unsettled()
            for state in chain[1:]:
                state.hang_up()
            if self._options.dry_run:
                del chain[1:]
            if not chain:
                return
            head = chain[0]
            if head.connection is None:
                head.open(self._options)
            if head.connection is None:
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
        self.notes.append(done.notes)
        for relay, state, outcome in zip([None, *chain], chain, done.outcomes, strict=False):
            if relay and outcome.files_sent:
                state.relayed_by = relay.location.text
            state.add(outcome)

    def _open_source(self) -> tuple[Source | Connection, Opened]:
        if not self._start:
            source = Source(self._location.path, self._options, None)
            return source, Opened(source.place, source.is_file)
        try:
            connection, answer = _expect(Opened, *self._start(Open("source", self._location.path, self._options)))
        except PeerFailedError as error:
            raise SyncError(f"{self._location}: {error}") from None
        if self._options.bytes_per_second and messages.LIMITS_RATE not in answer.capabilities:
            connection.close()
            raise SyncError(
                f"{self._location} is served by an older Tensorway, which has no --bwlimit. Upgrade it there."
            )
        if messages.CHECKS_WRITERS not in answer.capabilities:
            # The first release would send each small file that a dry run asks about.
            self._options = msgspec.structs.replace(self._options, opens_files=False)
        connection.progress = self._progress
        return connection, answer

    def _open_targets(self) -> None:
        states = self._unsettled()
        # Logins that may ask for a password take turns at the terminal.
        in_turn = [state for state in states if len(states) == 1 or (state.location.kind == "ssh" and os.isatty(0))]
        threads = [
            threading.Thread(target=state.open, args=(self._options,), daemon=True)
            for state in states
            if state not in in_turn
        ]
        for thread in threads:
            thread.start()
        for state in in_turn:
            state.open(self._options)
        for thread in threads:
            thread.join()

    def _check_overlaps(self, source: Opened) -> None:
        states, overlap = self._unsettled(), places.is_directly_in if source.is_file else places.overlap
        for state in states:
            if places.holds(source.place, state.place) and places.holds(state.place, source.place):
                raise SamePlaceError(f"{self._location} and {state.location} overlap: they are one folder. Choose two.")
        pairs = [(self._location, state.location) for state in states if overlap(source.place, state.place)]
        pairs += [
            (one.location, other.location)
            for one, other in itertools.combinations(states, 2)
            if places.overlap(one.place, other.place)
        ]
        for one, other in pairs:
            raise UsageError(
                f"{one} and {other} overlap: one is the other, or lies inside it. Choose separate folders."
            )

    def _join(self, source: Source | Connection, chain: list[_TargetState]) -> Done:
        """Runs the sync along the chain. Raises if the source fails."""
        head, options = chain[0], self._options
        route, all_places = [state.hop() for state in chain], [state.place for state in self._states]
        order = messages.Receive(route[1:], relayed=False)
        assert head.connection
        if isinstance(source, Source):
            source.targets, head.connection.progress = all_places, self._progress
            try:
                head.connection.send(order)
                with agent.measuring(source, self._progress, options):
                    return sender.send(source, head.connection, options)
            except (LostError, PeerFailedError) as error:
                return Done([Outcome(error=str(error))], source.notes)
            except SyncError as error:
                head.connection.send_last(messages.Failed(str(error)))  # Returns once the target has tidied up.
                raise
        if head.location.kind == "local":
            from tensorway.sync.receive.receiver import receive
            from tensorway.sync.receive.target import Target

            source.send(messages.Send(all_places, [], messages.CAPABILITIES))
            reach = functools.partial(agent.reach, options=options, permissions=agent.CALLER)
            done = receive(Target(head.location.path, options, None), source, options, order, reach)
            source.send_last(done)
            return done
        source.send(messages.Send(all_places, route))
        if (done := source.expect(Done)).outcomes:
            return done
        source.send(messages.Send(all_places, [], head.connection.capabilities))
        head.connection.send(order)
        return _carry(source, head.connection)


def _carry(source: Connection, target: Connection) -> Done:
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
    target.unbounded_writes = True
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
