"""The stored sweeps and their trials."""

import sqlite3

from pydantic import ValidationError

from rainband_coordinator.decide.records import Run, State
from rainband_coordinator.decide.trials import Sweep, Trial
from rainband_coordinator.store.database.loading import infer_eval_data
from rainband_coordinator.store.database.named import Named


class Sweeps(Named[Sweep]):
    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db, "sweep")

    def add(self, sweep: Sweep, idempotency_key: str) -> None:
        self._db.execute(
            "INSERT INTO sweeps (id, name, idempotency_key, record) VALUES (?, ?, ?, ?)",
            (sweep.id, sweep.name, idempotency_key or None, sweep.model_dump_json()),
        )

    def save(self, sweep: Sweep) -> None:
        record = sweep.model_dump_json()
        self._db.execute("UPDATE sweeps SET record = ? WHERE id = ?", (record, sweep.id))

    def remove(self, sweep_id: str) -> None:
        self._db.execute("DELETE FROM trials WHERE sweep = ?", (sweep_id,))
        self._db.execute("DELETE FROM sweeps WHERE id = ?", (sweep_id,))

    def newest(self, limit: int | None) -> list[Sweep]:
        return self._where("1 ORDER BY number DESC LIMIT ?", limit or -1)

    def with_trials_to_start(self) -> list[Sweep]:
        return self._where("id IN (SELECT sweep FROM trials WHERE unstarted) ORDER BY number")

    def unstarted_counts(self) -> dict[str, int]:
        return dict(
            self._db.execute("SELECT sweep, count(*) FROM trials WHERE unstarted GROUP BY 1")
        )

    def put_trial(self, sweep_id: str, trial: Trial) -> None:
        unstarted = trial.state == State.QUEUED and not trial.run_id
        self._db.execute(
            "REPLACE INTO trials VALUES (?, ?, ?, ?)",
            (sweep_id, trial.number, unstarted, trial.model_dump_json()),
        )

    def remove_unchosen(self, sweep_id: str) -> None:
        """The Bayesian trials that have no point yet."""
        unchosen = [(sweep_id, trial.number) for trial in self.trials(sweep_id) if not trial.point]
        self._db.executemany("DELETE FROM trials WHERE sweep = ? AND number = ?", unchosen)

    def note(self, run: Run, deleted: bool = False) -> None:
        """Keeps a trial in step with its run. To be called when any run is saved or deleted."""
        try:
            trial = run.pool and self.trial(run.pool.sweep_id, run.pool.trial)
        except ValidationError:  # which must not keep the run from being stored
            return
        if trial and trial.run_id == run.id:
            trial.follow(run)
            trial.deleted = deleted
            if deleted and trial.state == State.PAUSED:
                trial.state = State.STOPPED
            self.put_trial(run.sweep_id, trial)
        elif trial and deleted and trial.earlier and trial.earlier.run_id == run.id:
            trial.earlier = None
            self.put_trial(run.sweep_id, trial)

    def trials(self, sweep_id: str) -> list[Trial]:
        trials = self._trials("sweep = ? ORDER BY number", sweep_id)
        infer_eval_data(trials)
        return trials

    def trial(self, sweep_id: str, number: int) -> Trial | None:
        return next(iter(self._trials("sweep = ? AND number = ?", sweep_id, number)), None)

    def next_to_start(self, sweep_id: str) -> Trial | None:
        found = self._trials("sweep = ? AND unstarted ORDER BY number LIMIT 1", sweep_id)
        return next(iter(found), None)

    def _decode(self, row_id: str, name: str, record: bytes) -> Sweep:
        return Sweep.model_validate_json(record)

    def _trials(self, condition: str, *values: object) -> list[Trial]:
        rows = self._db.execute(f"SELECT record FROM trials WHERE {condition}", values)
        return [Trial.model_validate_json(record) for (record,) in rows]
