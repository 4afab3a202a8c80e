"""The ledger against a model that keeps plain sets and works everything out afresh."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from rainband_ps.decide.ledger import Ledger

BATCHES = range(8)
SESSIONS = range(3)

sessions = st.sampled_from(SESSIONS)
batches = st.sampled_from(BATCHES)
windows = st.just(BATCHES) | st.builds(range, batches, st.integers(0, len(BATCHES)))


class LedgerAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger(len(BATCHES))
        self.settled = set()
        self.leases = {session: set() for session in SESSIONS}
        self.upcoming = {}

    def free(self, window):
        taken = self.settled.union(self.upcoming, *self.leases.values())
        return [batch for batch in window if batch not in taken]

    def grant(self, session, granted):
        self.ledger.lease(session, granted)
        self.leases[session].update(granted)
        self.upcoming = {b: owner for b, owner in self.upcoming.items() if b not in granted}

    @rule(session=sessions, window=windows, limit=st.integers(1, 3))
    def lease(self, session, window, limit):
        own = [b for b, owner in self.upcoming.items() if b in window and owner == session]
        others = [b for b, owner in self.upcoming.items() if b in window and owner != session]
        expected = (own + self.free(window) + others)[:limit]
        assert self.ledger.available(session, window, limit) == expected
        self.grant(session, expected)

    @rule(session=sessions, straggler=sessions)
    def take_over(self, session, straggler):
        self.grant(session, sorted(self.leases[straggler] - self.leases[session] - self.settled))

    @rule(session=sessions, window=windows)
    def mark_upcoming(self, session, window):
        assert list(self.ledger.free(window)) == self.free(window)
        for batch in self.free(window)[:1]:
            self.ledger.mark_upcoming(session, batch)
            self.upcoming[batch] = session

    @rule(session=sessions, pushed=st.lists(batches, min_size=1, max_size=2))
    def push_anything(self, session, pushed):
        still_open = self.leases[session] - self.settled
        counts = len(still_open.intersection(pushed)) == len(pushed)
        assert self.ledger.may_settle(session, pushed) == counts
        if counts:
            self.ledger.settle(pushed)
            self.settled.update(pushed)

    @rule(session=sessions)
    def push_what_was_leased(self, session):
        self.push_anything(session, sorted(self.leases[session]))

    @rule(session=sessions)
    def release(self, session):
        dropped, self.leases[session] = self.leases[session], set()
        assert self.ledger.release(session) == bool(self.free(dropped))

    @rule(session=sessions)
    def forget(self, session):
        self.ledger.forget(session)
        self.leases[session] = set()
        self.upcoming = {b: owner for b, owner in self.upcoming.items() if owner != session}

    @invariant()
    def they_agree(self):
        ledger, unsettled = self.ledger, set(BATCHES) - self.settled
        assert ledger.frontier == min(unsettled, default=len(BATCHES))
        assert ledger.settled == {batch for batch in self.settled if batch > ledger.frontier}
        assert ledger.is_done == (not unsettled)
        for session, leased in self.leases.items():
            assert sorted(ledger.held(session)) == sorted(leased & unsettled)
            marked = [batch for batch, owner in self.upcoming.items() if owner == session]
            assert ledger.upcoming(session) == marked
        for batch in BATCHES:
            assert sorted(ledger.holders(batch)) == [s for s in SESSIONS if batch in self.leases[s]]

    @invariant()
    def a_restored_ledger_offers_exactly_what_is_unsettled(self):
        restored = Ledger(len(BATCHES), self.ledger.frontier, self.ledger.settled)
        assert list(restored.free(BATCHES)) == sorted(set(BATCHES) - self.settled)


TestLedger = LedgerAndModel.TestCase
TestLedger.settings = settings(
    derandomize=True, deadline=None, max_examples=60, stateful_step_count=40
)


def test_of_two_results_for_a_batch_only_the_first_counts():
    ledger = Ledger(2)
    ledger.lease(1, [0, 1])
    ledger.lease(2, [1])
    assert ledger.may_settle(1, [0, 1])
    assert ledger.may_settle(2, [1])
    ledger.settle([1])
    assert not ledger.may_settle(2, [1])
    assert not ledger.may_settle(1, [0, 1])
    assert ledger.release(1)
    assert ledger.available(2, range(2), 2) == [0]
