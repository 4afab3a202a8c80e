"""What `--dry-run` prints: a spec file, with the files that would travel as its comments."""

from rainband.calls.submission import Submission
from rainband.job.bundle import size_text, sizes
from rainband.spec.unset import describe
from rainband.text import counted, table

_MOST_LEFT_OUT = 40


def preview(submission: Submission) -> str:
    parts = [_travelling(submission), _left_out(submission)]
    lines = "\n\n".join(filter(None, parts)).split("\n")
    return "\n".join([describe(submission.spec), *(f"# {line}".rstrip() for line in lines)])


def _travelling(submission: Submission) -> str:
    files = sizes(submission.bundle) if submission.bundle else {}
    if weights := submission.weights:
        files[f"{weights} (weights)"] = weights.stat().st_size
    rows = [[name, size_text(size)] for name, size in files.items()]
    total = [f"total: {counted(len(files), 'file')}", size_text(sum(files.values()))]
    parts = [table(["would travel", "size"], [*rows, total])] if files else []
    if name := submission.model_name:
        parts.append(f"The coordinator has the code of {name} already.")
    return "\n".join(parts)


def _left_out(submission: Submission) -> str:
    rows = [[name, reason] for name, reason in submission.left_out.items()]
    if len(rows) > _MOST_LEFT_OUT:  # those nearest the top say the most
        rows.sort(key=lambda row: row[0].removesuffix("/").count("/"))
        rows[_MOST_LEFT_OUT:] = [[f"and {len(rows) - _MOST_LEFT_OUT:,} more", ""]]
    return table(["would stay behind", "why"], rows) if rows else ""
