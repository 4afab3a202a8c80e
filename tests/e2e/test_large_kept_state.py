"""A run whose kept state is larger than a safetensors header may be."""

import pytest

import rainband
from tests.support.scripts import write_script

pytestmark = pytest.mark.long

SCRIPT = """
notes = {"text": "x" * 101_000_000, "steps": []}
run = rainband.prepare(model, data, keep={"optimizer": optimizer, "notes": notes}, batch_size=8)
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    notes["steps"].append(step.index)
(run.files / "notes").write_text(f"{len(notes['text'])} {notes['steps']}")
"""


def test_it_is_exported_and_goes_on_from_its_checkpoint(client, tmp_path):
    run = client.submit(rainband.RunSpec(script=write_script(tmp_path, SCRIPT), max_steps=2))
    assert run.wait(timeout=90).state == "completed"
    run.resume(max_steps=4)
    assert run.wait(timeout=90).state == "completed"
    run.export(tmp_path / "out")
    assert (tmp_path / "out/files/notes").read_text() == "101000000 [0, 1, 2, 3]"
    run.delete()
