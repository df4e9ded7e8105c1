"""A LoRA fine-tune of a Hugging Face encoder: from which chapter of Python's reference is a sentence?

It needs `pip install transformers peft`, and downloads 90 MB on its first run.
"""

import re
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

import raytrain
from raytrain import Family

CHAPTERS = ["compound", "debugger", "specialnames", "string-methods"]
SENTENCES_PER_CHAPTER = 120

# Each trial would report that the classifier is new.
logging.set_verbosity_error()
logging.disable_progress_bar()


def sentences_of(chapter):
    sentences = re.split(r"(?<=[a-z]\.) (?=[A-Z])", " ".join(topics[chapter].split()))
    return [sentence for sentence in dict.fromkeys(sentences) if 30 < len(sentence) < 200]


class Lora(Family):
    @dataclass
    class Config:
        name: str = "sentence-transformers/all-MiniLM-L6-v2"
        rank: int = 8
        dropout: float = 0.1

    objective = ("cross_entropy", "min")

    def __init__(self, config, train):
        super().__init__()
        model = config.model
        # It arrives in evaluation mode, and raytrain turns its dropout on.
        base = AutoModelForSequenceClassification.from_pretrained(model.name, num_labels=len(CHAPTERS))
        adapters = LoraConfig(task_type="SEQ_CLS", r=model.rank, lora_alpha=16, lora_dropout=model.dropout)
        self.model = get_peft_model(base, adapters)

    @staticmethod
    def load_data(config):
        tokenizer = AutoTokenizer.from_pretrained(config.model.name)

        def collate(items):
            texts, labels = zip(*items, strict=True)
            batch = tokenizer(list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt")
            batch["labels"] = torch.tensor(labels)
            return batch

        items = [
            (sentence, label)
            for label, chapter in enumerate(CHAPTERS)
            for sentence in sentences_of(chapter)[:SENTENCES_PER_CHAPTER]
        ]
        train, val = random_split(items, [0.8, 0.2])
        return {
            "train": DataLoader(train, config.train.batch_size, shuffle=True, collate_fn=collate),
            "val": DataLoader(val, 32, collate_fn=collate),
        }

    def configure_optimizers(self, config):
        """The new classifier learns faster than the adapters."""
        trained = {name: p for name, p in self.named_parameters() if p.requires_grad}
        adapters = [p for name, p in trained.items() if "lora_" in name]
        head = [p for name, p in trained.items() if "lora_" not in name]
        groups = [{"params": adapters}, {"params": head, "lr": 5 * config.optim.lr}]
        return torch.optim.AdamW(groups, config.optim.lr, weight_decay=config.optim.weight_decay)

    def forward(self, batch):
        output = self.model(**batch)
        raytrain.log({"accuracy": (output.logits.argmax(1) == batch["labels"]).float().mean()})
        return {"cross_entropy": output.loss}
