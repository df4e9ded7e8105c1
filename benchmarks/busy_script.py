"""A script that uses so many seconds of a core, and prints nine scores: python busy_script.py RATE SECONDS

A fixed amount of work would take as long as the machine's speed of the moment makes it.
"""

import math
import sys
import time

rate, seconds = map(float, sys.argv[1:3])
for epoch in range(1, 10):
    while time.process_time() < seconds * epoch / 9:
        sum(range(10_000))
    print(f"epoch {epoch}: loss {math.log10(rate / 1e-3) ** 2 + 1 / epoch}")
