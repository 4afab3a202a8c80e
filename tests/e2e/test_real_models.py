"""Pretrained transformers, a ResNet, a model of over 2 GiB, and data that outgrows memory.

`make test-slow` installs what they need. The first downloads distilgpt2 from Hugging Face.
"""

import runpy
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

import rainband
from tests.support.commands import write_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
EXAMPLES = Path(__file__).parents[2] / "examples"


def complete(client, model, **spec):
    run = client.submit(rainband.RunSpec(model=model, min_workers=spec.get("workers", 1), **spec))
    result = run.wait(timeout=800)
    assert result.state == "completed", result.failure
    return run


def test_fine_tuning_distilgpt2_follows_a_plain_loop(client, tmp_path):
    import transformers

    params = {"config": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}}
    file = runpy.run_path(str(EXAMPLES / "fine_tune.py"))
    model, data = file["build_model"](params).train(), file["train_data"](params)
    optimizer = file["build_optimizer"](model, params)
    scheduler, losses = file["build_scheduler"](optimizer, 10), []
    for step in range(10):
        start = step % 5 * 4
        loss = model(**file["collate"]([data[n] for n in range(start, start + 4)])).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    keys = {"batch_size": 2, "max_steps": 10, "shuffle": False, "solver": {"clip_norm": 1}}
    keys |= {"mode": {"optimizer_on": "servers"}}
    run = complete(client, EXAMPLES / "fine_tune.py", params=params, workers=2, shards=2, **keys)
    trained = [point.values["loss"] for point in run.metrics()]
    print("largest difference:", max(abs(a - b) for a, b in zip(trained, losses, strict=True)))
    assert trained == pytest.approx(losses, abs=1e-3)
    run.export(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "files", output_loading_info=True
    )
    assert not any(report.values())
    batch = file["collate"]([data[0], data[1]])
    assert loaded(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), abs=1e-3)


def test_a_lora_script_comes_back_as_an_adapter(client, tmp_path):
    import peft
    import transformers

    keys = {"script": EXAMPLES / "scripts/lora.py", "args": "--steps 8 --batch-size 2"}
    run = complete(client, None, workers=2, **keys)
    run.export(tmp_path)
    assert sum(path.stat().st_size for path in (tmp_path / "files").iterdir()) < 400_000
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "files")
    torch.testing.assert_close(dict(tuned.state_dict()), run.state_dict(), rtol=0, atol=0)
    assert all(v.abs().max() > 1e-3 for k, v in tuned.state_dict().items() if "lora_B" in k)


RESNET = """
class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first, second = unit(inputs, outputs, 3, stride), unit(outputs, outputs, 3, 1)
        self.main = nn.Sequential(*first, nn.ReLU(), *second)
        self.skip = nn.Sequential(*(unit(inputs, outputs, 1, stride) if stride > 1 else ()))
    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()

def unit(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)

def build_model():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = *unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 2)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)

def train_data():
    labels = torch.arange(128) % 2
    noise = torch.randn(128, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return TensorDataset(noise + 2 * labels.view(-1, 1, 1, 1), labels)

eval_data = train_data
"""


@pytest.mark.parametrize("mode", ["synchronous", "downpour", "elastic", "averaging", "diloco"])
def test_a_resnet_18_evaluates_the_same_after_export(client, tmp_path, mode):
    path = write_model(tmp_path, RESNET)
    # BatchNorm's variance starts at 1 and forgets a tenth of that a step. After 16 steps what is
    # left is still several times the last layers' true variance, in plain PyTorch too.
    keys = {"batch_size": 16, "epochs": 8, "solver": {"type": "sgd", "lr": 0.003, "momentum": 0.9}}
    run = complete(client, path, mode=mode, workers=2, shards=2, **keys)
    file = runpy.run_path(str(path))
    model, (images, labels) = file["build_model"]().eval(), file["eval_data"]().tensors
    safetensors.torch.load_model(model, run.export(tmp_path / "out"))
    with torch.no_grad():
        logits = model(images)
    loss, accuracy = (
        torch.nn.functional.cross_entropy(logits, labels),
        (logits.argmax(1) == labels).double().mean(),
    )
    assert run.info().eval == pytest.approx(
        {"loss": loss.item(), "accuracy": accuracy.item()}, abs=1e-4
    )
    assert accuracy > 0.9


def test_a_model_above_two_gibibytes_takes_steps_and_checkpoints(client, tmp_path):
    path = write_model(
        tmp_path,
        """
def build_model(): return nn.ParameterList([torch.zeros(2**29 + 1000)])
def compute_loss(model, batch): return -model[0].sum()
del eval_data
""",
    )
    keys = {"solver": {"type": "sgd", "lr": 1}, "checkpoint": {"interval": 2}, "transport": "grpc"}
    run = complete(client, path, batch_size=8, max_steps=3, shards=1, **keys)
    assert [event.step for event in run.watch() if event.kind == "checkpoint"] == [2, 3]
    with safetensors.safe_open(run.export(tmp_path / "out"), "pt") as file:
        assert [bound.item() for bound in file.get_tensor("0").aminmax()] == [3, 3]
    (tmp_path / "out" / "model.safetensors").unlink()


def test_ten_times_the_files_take_no_more_memory(client, tmp_path):
    rows = {"x": torch.zeros(256, 4096), "y": torch.zeros(256, dtype=torch.long)}
    safetensors.torch.save_file(rows, tmp_path / "part.safetensors")
    path = write_model(
        tmp_path,
        f"""
import psutil, rainband
def build_model(): return nn.Linear(4096, 2)
def train_data(params):
    paths = [{str(tmp_path / "part.safetensors")!r}] * params["files"]
    return rainband.data.Files(paths, keys=["x", "y"])
class Gauge(rainband.Hook):
    def after_batch(self, batch, model): self.run.log(rss=psutil.Process().memory_info().rss)
def build_hooks(): return [Gauge()]
del eval_data
""",
    )
    peaks = []
    for files in (30, 300):  # 126 MB and 1.26 GB
        points = complete(client, path, params={"files": files}, batch_size=128).metrics()
        peaks.append(max(point.values["rss"] for point in points if point.kind == "log") / 1e6)
    print("peak MB:", peaks)
    assert peaks[1] < peaks[0] + 20


@pytest.mark.parametrize(
    ("example", "spec", "most"),
    [
        ("own_loop.py", {"epochs": 30, "solver": {"lr": 0.01}}, 0.3),
        ("recommender.py", {"epochs": 3, "batch_size": 1024}, 0.1),
    ],
)
def test_the_examples_learn(client, example, spec, most):
    assert complete(client, EXAMPLES / example, workers=2, **spec).info().eval["loss"] < most
