import pytest

from rainband_worker.agent.output import LINES_PER_SECOND, MAX_LINE_BYTES, MAX_LINES, OutputBuffer


def lines_of(*writes):
    buffer = OutputBuffer()
    for data in writes:
        buffer.write("run", data)
    buffer.end_line()
    return list(buffer.take().lines)


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"one\n\ntwo", ["one", "", "two"]),
        (b"one\r\ntwo\r\n", ["one", "two"]),
        (b"\r 10%\r 50%\r100%\ndone\n", ["100%", "done"]),
        (b" 10%\r100%\r", ["100%"]),
        ("λ = ½\n".encode(), ["λ = ½"]),
        (b"a\xffb\n", ["a\ufffdb"]),
    ],
)
def test_lines_are_as_a_terminal_shows_them_wherever_the_reads_end(data, lines):
    for cut in range(len(data)):
        assert lines_of(data[:cut], data[cut:]) == lines


def test_a_line_is_taken_once_and_only_when_whole():
    buffer = OutputBuffer()
    buffer.write("run", b"one\ntw")
    output = buffer.take()
    assert (output.run_id, output.lines) == ("run", ["one"])
    assert buffer.take() is None
    buffer.write("run", b"o\n")
    buffer.end_line()
    assert buffer.take().lines == ["two"]


def test_a_long_line_is_cut_and_the_next_is_whole():
    assert lines_of(*[b"x" * MAX_LINE_BYTES] * 3, b"\nnext") == ["x" * MAX_LINE_BYTES, "next"]


def test_a_flood_is_counted_and_held_to_a_rate():
    now = 0
    buffer = OutputBuffer(lambda: now)
    assert buffer.write("run", b"line\n")
    assert not buffer.write("run", b"line\n" * (MAX_LINES + 1233))
    assert buffer.take().lines == ["line"] * MAX_LINES + ["[1,234 lines left out]"]
    now = 2
    assert not buffer.write("run", b"line\n" * (2 * LINES_PER_SECOND + 5))
    assert buffer.take().lines == ["line"] * 2 * LINES_PER_SECOND + ["[5 lines left out]"]
    now = 60
    assert buffer.write("run", b"calm\n")
    assert buffer.take().lines == ["calm"]


def test_one_runs_output_never_reaches_another():
    buffer = OutputBuffer()
    buffer.write("first", b"line\n" * (MAX_LINES + 1) + b"unfinished")
    buffer.write("second", b"own\n")
    output = buffer.take()
    assert (output.run_id, output.lines) == ("second", ["own"])
