"""Who is overdue, and how waiting for a slow link bears on that."""

from rainband.trainer.link.heartbeat import HEARTBEAT_SECONDS
from rainband_ps.decide.attendance import OVERDUE_SECONDS, Attendance


def away_with_a_batch(usual_seconds):
    """Seats 1 and 2, which left at time 0."""
    attendance = Attendance()
    for seat in (1, 2):
        attendance.depart(seat, 1, -usual_seconds)
        attendance.arrive(seat, 0)
        attendance.depart(seat, 1, 0)
    return attendance


def test_a_transfer_of_an_hour_makes_no_seat_overdue_but_excuses_no_other():
    attendance = away_with_a_batch(0.1)
    for now in range(0, 3600, int(HEARTBEAT_SECONDS)):
        assert attendance.is_busy(1, now)
        attendance.extend_deadline(1, now)
    assert attendance.overdue(3600) == [2]


def test_code_that_hangs_after_a_transfer_gets_only_the_usual_time():
    for usual, allowed in ((0.1, OVERDUE_SECONDS), (20, 60)):
        attendance = away_with_a_batch(usual)
        attendance.extend_deadline(1, 100)
        assert not attendance.is_overdue(1, 100 + allowed)
        assert attendance.is_overdue(1, 101 + allowed)
        assert not attendance.is_deadline_extended(1, 101 + allowed)


def test_a_seat_with_no_session_is_deadline_extended_while_it_fetches_the_model():
    attendance = Attendance()
    attendance.reseat([1, 2], 2, now=0)
    attendance.extend_deadline(1, 700)
    assert attendance.overdue(701) == [2]


def test_waiting_at_shard_0_extends_no_deadline_and_a_stranger_gets_no_seat():
    attendance = away_with_a_batch(0.1)
    attendance.arrive(1, 1)
    attendance.extend_deadline(1, 2)
    attendance.extend_deadline(9, 2)
    assert not attendance.is_deadline_extended(1, 2)
    assert attendance.overdue(100) == [2]
