"""Writes handwritten digits as shards of JSON lines: python make_shards.py [FOLDER]

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak 1998, CC BY 4.0).
"""

import json
import sys
from pathlib import Path

from sklearn.datasets import load_digits

ITEMS_PER_SHARD, VAL_SHARDS = 150, 2

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("shards")
folder.mkdir(parents=True, exist_ok=True)
pixels, labels = load_digits(return_X_y=True)
lines = [json.dumps({"pixels": x, "label": y}) for x, y in zip(pixels.tolist(), labels.tolist(), strict=True)]
for number, start in enumerate(range(0, len(lines), ITEMS_PER_SHARD)):
    split = "val" if number < VAL_SHARDS else "train"
    (folder / f"{split}-{number:03d}.jsonl").write_text("\n".join(lines[start : start + ITEMS_PER_SHARD]))
