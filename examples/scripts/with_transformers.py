"""A script for Hugging Face's `Trainer`, which takes that one's usual flags."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(arguments.seed)
# The class of a text is its first token.
items = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(1, 5, (160, 6))]
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
model = BertForSequenceClassification(BertConfig(vocab_size=5, **sizes))
trainer = Trainer(model, arguments, train_dataset=items[:128], eval_dataset=items[128:])
trainer.train()
trainer.save_model()
