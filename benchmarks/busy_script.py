"""A script that keeps one core busy, and prints nine scores: python busy_script.py RATE STEPS"""

import math
import sys

rate, steps = float(sys.argv[1]), int(sys.argv[2])
for epoch in range(1, 10):
    sum(step * step for step in range(steps // 9))
    print(f"epoch {epoch}: loss {math.log10(rate / 1e-3) ** 2 + 1 / epoch}")
