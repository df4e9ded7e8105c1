"""Hugging Face's `Trainer` on a small BERT, which tells what module of Python a piece of source is from."""

import collections
import importlib
import inspect
import random
import re

import transformers

(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)

MODULES, LENGTH = (
    [
        "argparse",
        "ast",
        "difflib",
        "doctest",
        "inspect",
        "ipaddress",
        "pickle",
        "subprocess",
        "tarfile",
        "typing",
    ],
    16,
)
sources = [re.findall(r"[a-z]+", inspect.getsource(importlib.import_module(name))) for name in MODULES]
common = collections.Counter(word for words in sources for word in words).most_common(1500)
numbers = {word: number for number, (word, _) in enumerate(common, 1)}
items = [
    {"input_ids": [numbers.get(word, 0) for word in words[start : start + LENGTH]], "labels": label}
    for label, words in enumerate(sources)
    for start in range(0, len(words) - LENGTH, LENGTH)
]
random.shuffle(items)
sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
config = transformers.BertConfig(vocab_size=len(numbers) + 1, num_labels=len(MODULES), **sizes)
model = transformers.BertForSequenceClassification(config)
trainer = transformers.Trainer(model, arguments, train_dataset=items[512:], eval_dataset=items[:512])
trainer.train()
trainer.save_model()
