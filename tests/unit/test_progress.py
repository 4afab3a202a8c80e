import io

from rainband import Event, RunInfo
from rainband.launch.progress import Pace, PlainLines, progress_bar
from rainband.text import printable


def at(steps, seconds, **more):
    fields = {"state": "running", "total_steps": 1000, "samples": steps * 64, "loss": 0.5} | more
    return RunInfo(id="abc", name="digits", steps=steps, seconds=seconds, **fields)


def lines_for(*timed_events):
    stream, now = io.StringIO(), [0.0]
    show = PlainLines(stream, lambda: now[0])
    for now[0], event in timed_events:
        show(Event("progress", run=event) if isinstance(event, RunInfo) else event)
    return stream.getvalue().splitlines()


def test_plain_progress_is_paced_but_the_end_always_shows():
    updates = [(second, at(100 * second, second)) for second in range(1, 10)]
    assert lines_for(*updates, (10, at(1000, 10, state="completed"))) == [
        "step 100/1,000, loss 0.5, 6,400 samples/s, 9.0 s left",
        "step 600/1,000, loss 0.5, 6,400 samples/s, 4.0 s left",
        "step 1,000/1,000, loss 0.5, 6,400 samples/s",
    ]


def test_a_reason_is_told_once():
    waiting = at(0, 0, state="queued", reason="waiting for 2 workers")
    assert lines_for((0, waiting), (9, waiting)) == ["waiting for 2 workers"]
    slow = [(n, at(0, 0, reason=f"a has been busy with batch 3 for {n} s")) for n in (10, 20)]
    assert lines_for(*slow) == ["a has been busy with batch 3 for 10 s"]
    waits = [(n, at(0, 0, reason=f"waiting for a, for {n} s now")) for n in (15, 16)]
    assert lines_for(*waits) == ["waiting for a, for 15 s now"]


def test_notices_evaluations_and_output_become_lines():
    assert lines_for(
        (0, Event("notice", "rolled back to step 3")),
        (0, Event("checkpoint", "saved")),
        (0, Event("eval", step=100, values={"accuracy": 0.91234, "loss": 0.25})),
        (0, Event("output", "\x1b[2Jhello", node="worker-1")),
    ) == [
        "rolled back to step 3",
        "eval at step 100: loss 0.25, accuracy 0.9123",
        "[worker-1] hello",
    ]


def test_speed_follows_the_recent_past_and_survives_a_rollback():
    pace = Pace()
    pace.figures(at(100, 100))
    assert pace.figures(at(200, 110))[1:] == ["640 samples/s", "1 min 20 s left"]
    assert pace.figures(at(50, 50))[1:] == ["64 samples/s", "15 min 50 s left"]


def test_no_control_character_gets_through():
    assert printable("\x1b[31mred\x1b[0m\x1b]0;title\x07\ta\r\nb") == "red\ta\nb"
    assert printable("\x1bc\x08\r\x9b\u202e") == r"\x1bc\x08\r\x9b\u202e"


def test_the_bar_shows_figures_and_prints_markup_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    stream = io.StringIO()
    with progress_bar(stream) as show:
        show(Event("output", "[bold]x[/nothing] :smile:", node="worker-0"))
        show(Event("progress", run=at(500, 5, reason="waiting for [red]")))
    shown = printable(stream.getvalue())
    assert "[worker-0] [bold]x[/nothing] :smile:\n" in shown
    assert "500/1,000  loss 0.5  6,400 samples/s  5.0 s left" in shown
    assert "waiting for [red]" in shown
