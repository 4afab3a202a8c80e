"""One evaluation of one snapshot of the weights, shared out among the workers."""

from collections import defaultdict

from rainband_ps.ledger import Ledger
from rainband_ps.tally import weighted_sum
from rainband_ps.turns import Score


class Evaluation:
    def __init__(self, step: int, batches: int) -> None:
        self.step = step
        self.ledger = Ledger(batches)
        self._scores: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, session: int, score: Score) -> None:
        if self.ledger.may_settle(session, [score.batch]):
            self.ledger.settle([score.batch])
            for name, pair in score.values.items():
                self._scores[name].append(pair)

    def result(self) -> dict[str, float]:
        totals = {name: weighted_sum((1, w) for _, w in p) for name, p in self._scores.items()}
        return {name: weighted_sum(self._scores[name]) / w for name, w in totals.items() if w > 0}
