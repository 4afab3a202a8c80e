"""A transformers Trainer trains as it does in its own loop."""

import runpy
from copy import deepcopy

import pytest
import torch

from rainband import RunSpec
from rainband.errors import ModelError, SpecError
from rainband.trainer.data.batches import Batches
from rainband.trainer.setup import Setup
from tests.frameworks.comparing import assert_trained_alike, notices_of, points_of
from tests.support.commands import write_model
from tests.support.model_files import open_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BASE = """
import pathlib
import datasets, tokenizers
import transformers as T

del train_data, eval_data
WORDS = ["[PAD]", *"abcdefghijk"]
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
TOKENIZER = T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
TOKENIZER.model_input_names = ["input_ids", "attention_mask"]
Kind, ARGS, MORE = T.Trainer, {}, {}

def rows(count):
    draw = torch.Generator().manual_seed(count)
    ids = [torch.randint(1, 12, (2 + n * 5 % 9,), generator=draw).tolist() for n in range(count)]
    return [{"input_ids": each, "label": each[0] % 2, "text": "unused"} for each in ids]

def data(count):
    return datasets.Dataset.from_list(rows(count))

def build_model():
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    drops = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return T.BertForSequenceClassification(T.BertConfig(vocab_size=12, **sizes, **drops))

def build_trainer(params):
    usual = dict(
        output_dir=pathlib.Path(__file__).parent / "theirs", report_to="none", learning_rate=0.01,
        adam_epsilon=1e-4, per_device_train_batch_size=params.get("size", 4),
    )
    args = T.TrainingArguments(**usual | ARGS)
    given = dict(train_dataset=data(60), eval_dataset=data(21), processing_class=TOKENIZER)
    return Kind(model_init=lambda: build_model(), args=args, **given | MORE)
"""
LANGUAGE = """
def build_model():
    drops = dict(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, bos_token_id=None, eos_token_id=None)
    return T.GPT2LMHeadModel(T.GPT2Config(vocab_size=12, n_embd=16, n_layer=1, n_head=2, **drops))
def data(count):
    return [{"input_ids": row["input_ids"], "text": "unused"} for row in rows(count)]
MORE = dict(data_collator=T.DataCollatorForLanguageModeling(TOKENIZER, mlm=False))
ARGS = dict(
    max_steps=10, gradient_accumulation_steps=2, warmup_steps=3, lr_scheduler_type="cosine",
    weight_decay=0.5, max_grad_norm=0.3, seed=7, gradient_checkpointing=True,
)
"""
LORA = """
import peft
whole = build_model
def build_model():
    return peft.get_peft_model(whole(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
ARGS |= dict(label_smoothing_factor=0.1, gradient_checkpointing=False)
"""
OWN_LOSS = """
class Kind(T.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        smoothing = self.state.global_step / self.state.max_steps / 2
        loss = nn.functional.cross_entropy(outputs.logits, labels, label_smoothing=smoothing)
        self.log({"smoothing": smoothing})
        return (loss, outputs) if return_outputs else loss
ARGS = dict(num_train_epochs=2.5, optim="sgd", learning_rate=0.3)
"""
SCORED = """
def compute_metrics(prediction):
    order = prediction.predictions[:, 1].argsort()
    return {"rank": order.argsort()[prediction.label_ids == 1].mean(), "report": "words"}
MORE = dict(compute_metrics=compute_metrics)
ARGS = dict(max_steps=10, eval_strategy="steps", eval_steps=4, label_smoothing_factor=0.1)
"""
PLATEAU = """
ARGS = dict(
    max_steps=10, eval_strategy="steps", eval_steps=2, lr_scheduler_type="reduce_lr_on_plateau",
    lr_scheduler_kwargs=dict(patience=0, factor=0.5, threshold=0.9),
)
"""


def fit(path, size):
    with torch.random.fork_rng():
        trainer = runpy.run_path(str(path))["build_trainer"]({"size": size})
        before = deepcopy(trainer.model.state_dict())
        trainer.train()
    assert trainer.state.global_step == 10
    return before, trainer.model.state_dict(), trainer


@pytest.mark.parametrize(
    ("changes", "size", "workers"),
    [
        pytest.param(LANGUAGE, 8, 2, id="language"),
        pytest.param(LANGUAGE + LORA, 8, 2, id="lora"),
        pytest.param(OWN_LOSS, 16, 2, id="own loss"),
        pytest.param(OWN_LOSS + "ARGS['gradient_accumulation_steps'] = 2", 8, 1, id="accumulated"),
        pytest.param(PLATEAU, 8, 2, id="plateau"),
    ],
)
def test_the_weights_follow_the_trainers(train, tmp_path, changes, size, workers):
    path = write_model(tmp_path, BASE + changes)
    run = train(path, workers=workers, params={"size": size // workers})
    assert_trained_alike(run, *fit(path, size)[:2])
    assert "optimizer: " in notices_of(run)
    assert "newly built" not in str(list(run.watch()))


def test_evaluations_and_their_metrics_are_the_trainers(train, tmp_path):
    path = write_model(tmp_path, BASE + SCORED)
    run = train(path, workers=3)
    before, after, trainer = fit(path, 12)
    assert_trained_alike(run, before, after)
    theirs = trainer.evaluate()
    expected = {"loss": theirs["eval_loss"], "rank": theirs["eval_rank"]}
    assert points_of(run, "eval")[10] == pytest.approx(expected, abs=1e-4)
    assert list(points_of(run, "eval")) == [4, 8, 10]


def test_predictions_of_unequal_widths_are_padded_as_the_trainer_pads_them(train, tmp_path):
    changes = """
ARGS |= dict(per_device_eval_batch_size=2)
MORE["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)
MORE["compute_metrics"] = lambda p: {"sum": p.predictions.sum() + p.label_ids.sum()}
"""
    path = write_model(tmp_path, BASE + LANGUAGE + changes)
    run = train(path, workers=2)
    assert points_of(run, "eval")[10]["sum"] == fit(path, 8)[2].evaluate()["eval_sum"]


@pytest.fixture
def adapted(tmp_path):
    """Gives the recipe, its spec and the run's first lines."""

    def adapted(changes="", **keys):
        spec = RunSpec(model="model.py", **keys)
        recipe = open_model(tmp_path, BASE + changes, spec)
        lines = Setup(recipe, Batches(recipe, spec), has_gpu=False).describe()
        return recipe, spec.over(recipe.keys), "\n".join(lines)

    return adapted


def test_what_only_reports_is_passed_over(adapted):
    assert adapted("ARGS = dict(warmup_steps=2, per_device_eval_batch_size=4)")[2].splitlines() == [
        (
            "loss: from the Trainer; optimizer: AdamW, from the Trainer; "
            "schedule: linear with a warm-up to step 2, from the Trainer"
        ),
        "model.py: the Trainer's shuffle gives each epoch's 60 indices",
    ]
    changes = """
class Mine(T.TrainerCallback): ...
class Kind(T.Trainer):
    def evaluate(self): ...
def compute_loss(model, batch): ...
ARGS, MORE = dict(save_steps=7, eval_delay=2), dict(callbacks=[Mine()])
"""
    assert "compute_loss is never called" in adapted(changes)[2]


def test_settings_become_keys_that_the_spec_overrides(adapted):
    changes = """
ARGS = dict(
    bf16=True, use_cpu=True, eval_strategy="epoch", save_strategy="epoch", num_train_epochs=5,
    load_best_model_at_end=True, metric_for_best_model="eval_f1", gradient_accumulation_steps=3,
)
MORE = dict(callbacks=[T.EarlyStoppingCallback(4)])
"""
    spec = adapted(changes, epochs=2)[1]
    assert (spec.batch_size, spec.micro_batch_size, spec.epochs) == (12, 4, 2)
    assert (spec.precision, spec.solver.clip_norm, spec.eval.interval) == ("bf16", 1, 5)
    assert vars(spec.early_stopping) == {
        "metric": "f1",
        "direction": "max",
        "patience": 4,
        "keep": "best",
    }


def test_the_tokenizer_is_saved_beside_the_model(adapted, tmp_path):
    import transformers

    recipe = adapted()[0]
    recipe.export(recipe.build_model(), tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").pad_token == "[PAD]"
    assert transformers.AutoModel.from_pretrained(tmp_path / "out").config.vocab_size == 12


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ("def build_trainer(): return build_model()", {}, "must return a transformers.Trainer"),
        ("", {"solver": {"lr": 0.1}}, "no effect, because the model file defines build_trainer"),
    ],
)
def test_what_cannot_be_followed_is_refused(adapted, changes, keys, message):
    with pytest.raises((ModelError, SpecError), match=message):
        adapted(changes, **keys)
