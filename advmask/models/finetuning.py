"""Trains a classifier with transformers' Trainer, into an ordinary Hugging Face folder."""

import contextlib
import importlib.util
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from ..errors import AdvmaskError
from ..texts import Text, sentences
from .families import check_architecture, weights_of
from .loading import explaining_failure, load_config, load_model

Labelled = list[tuple[Text, int]]


@dataclass(frozen=True)
class Training:
    epochs: float
    learning_rate: float
    batch_size: int
    max_length: int
    seed: int
    device: str
    dtype: str = "float32"

    def __post_init__(self) -> None:
        AdvmaskError.unless_all_hold(
            self,
            epochs=(self.epochs > 0, "above 0"),
            learning_rate=(self.learning_rate > 0, "above 0"),
            batch_size=(self.batch_size > 0, "above 0"),
            max_length=(self.max_length >= 5, "at least 5"),
            device=(self.device in ("cpu", "cuda"), "cpu or cuda"),
        )


def class_names(labels: list[str]) -> list[str]:
    """Numbers in numerical order, names in alphabetical."""
    names = sorted(
        set(labels), key=lambda x: (not x.isdecimal(), int(x) if x.isdecimal() else 0, x)
    )
    if not 2 <= len(names) <= max(2, len(labels) // 2):
        raise AdvmaskError(
            f"the {len(labels)} labels take {len(names)} values, and a classifier needs two or "
            "more that repeat; check --label-column"
        )
    return names


def hold_out(rows: Labelled, share: float, seed: int) -> tuple[Labelled, Labelled]:
    """Training and validation rows, with every copy of a text on one side."""
    texts = list(dict.fromkeys(text for text, _ in rows))
    count = max(1, round(share * len(texts)))
    if not 0 < share < 1 or count >= len(texts):
        raise AdvmaskError(f"a validation share of {share} leaves none of {len(texts)} texts apart")
    held = set(Random(seed).sample(texts, count))
    return [row for row in rows if row[0] not in held], [row for row in rows if row[0] in held]


def _load_base(name: str, classes: list[str]) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with explaining_failure(name):
        config = load_config(name)
        config.id2label = dict(enumerate(classes))
        config.label2id = {label: number for number, label in enumerate(classes)}
        config.problem_type = "single_label_classification"
        check_architecture(config)
        model = load_model(
            AutoModelForSequenceClassification, name, config, ignore_mismatched_sizes=True
        )
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def finetune(
    base: str,
    classes: list[str],
    training_rows: Labelled,
    validation_rows: Labelled,
    output: Path,
    training: Training,
    progress: bool,
) -> float:
    """Returns the validation accuracy. `output` appears only when it is whole."""
    if importlib.util.find_spec("accelerate") is None:
        raise AdvmaskError("fine-tuning needs accelerate: run `pip install accelerate`")
    from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed

    set_seed(training.seed)
    model, tokenizer = _load_base(base, classes)
    limit = min(training.max_length, weights_of(model).embeddings.max_length)
    # Longer texts would meet positions that training never saw.
    tokenizer.model_max_length = min(limit, tokenizer.model_max_length)

    def encoded(rows: Labelled) -> list[dict[str, Any]]:
        return [{**tokenizer(*sentences(text), truncation=True), "label": n} for text, n in rows]

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
        staged = Path(scratch, "model")
        steps = training.epochs * len(training_rows) / training.batch_size
        by_length: dict[str, Any] = {"train_sampling_strategy": "group_by_length"}
        if not hasattr(TrainingArguments, "train_sampling_strategy"):  # its name in transformers 4
            by_length = {"group_by_length": True}
        arguments = TrainingArguments(
            scratch,
            num_train_epochs=training.epochs,
            learning_rate=training.learning_rate,
            per_device_train_batch_size=training.batch_size,
            warmup_steps=round(0.06 * steps),
            weight_decay=0.01,
            seed=training.seed,
            use_cpu=training.device == "cpu",
            dataloader_pin_memory=training.device != "cpu",
            bf16=training.dtype == "bfloat16",
            **by_length,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=not progress,
        )
        trainer: Any = Trainer(
            model, arguments, train_dataset=encoded(training_rows), processing_class=tokenizer
        )
        trainer.remove_callback(PrinterCallback)
        with contextlib.redirect_stdout(sys.stderr):  # the Trainer's summary is progress
            trainer.train()
            predicted = trainer.predict(encoded(validation_rows))
        model.save_pretrained(staged)
        tokenizer.save_pretrained(staged)
        staged.replace(output)
    return float((predicted.predictions.argmax(1) == predicted.label_ids).mean())
