"""A file name that is not UTF-8 is spelled out, wherever the user's code brings one up."""

import os

import pytest

import rainband
from rainband.node.machine import describe_node
from rainband.v1.control_pb2 import ROLE_WORKER
from tests.support.commands import write_model

NAME, SPELLED = os.fsdecode(b"caf\xe9"), r"caf\udce9"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"raise ValueError('cannot read ' + {NAME!r})", f"ValueError: cannot read {SPELLED}"),
        (f"return rainband.data.Files({NAME!r})", f"no file matches {SPELLED} "),
    ],
    ids=["the user's", "ours"],
)
def test_in_an_exception(client, tmp_path, statement, message):
    model = write_model(tmp_path, f"import rainband.data\ndef train_data(): {statement}")
    assert message in client.submit(model).wait(timeout=90).failure.message


def test_in_output_and_in_the_names_of_metrics(train, tmp_path):
    code = f"""
        import os
        def compute_metrics(model, batch): return {{{NAME!r}: 1}}
        def train_loop(run):
            os.write(1, b"bytes caf\\xe9\\n")
            for batch in run.batches():
                (loss := run.model(batch[0]).sum()).backward()
                run.log(**{{{NAME!r}: 2}})
                run.step(loss)
    """
    run = train(write_model(tmp_path, code))
    named = {p.kind: p.values[SPELLED] for p in run.metrics() if p.kind != "train"}
    assert named == {"log": 2, "eval": 1}
    lines = [event.text for event in run.logs()]
    assert "bytes caf\N{REPLACEMENT CHARACTER}" in lines


def test_beside_the_model_file(client, tmp_path):
    (tmp_path / f"{NAME}.py").touch()
    with pytest.raises(rainband.SpecError, match=r"caf\\udce9\.py is not UTF-8; rename it"):
        client.submit(write_model(tmp_path))


def test_in_a_nodes_name():
    assert describe_node(ROLE_WORKER, NAME).name == SPELLED
