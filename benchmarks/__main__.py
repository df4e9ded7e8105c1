"""python -m benchmarks [NAME ...] runs the named benchmarks, or all. Keep the machine otherwise idle."""

import subprocess
import sys

from benchmarks import calibration, decays, faults, race, scale, search, sweeps

# The first three can fail on a fault of raytrain's, which is best known early.
BENCHMARKS = {
    "large": faults.large_model,
    "outage": faults.outage,
    "kills": faults.kills,
    "memory": faults.memory,
    "scale": scale.main,
    "step": lambda: subprocess.run([sys.executable, "-m", "benchmarks.step"], check=True),
    "search": lambda: search.main([]),
    "race": lambda: race.main([]),
    "decays": decays.main,
    "calibration": calibration.main,
    "suggestion": scale.suggestion,
    "start": sweeps.start_up,
    "growth": sweeps.growth,
    "optuna": sweeps.against_optuna,
    "scripts": sweeps.scripts,
    "ray": sweeps.against_ray,
}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"unknown benchmark {', '.join(unknown)}: expected {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n== {name}", flush=True)
    BENCHMARKS[name]()
