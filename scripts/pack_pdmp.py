"""Makes the embedded data of the `pdmp` family: where the airports of the contiguous United States are.

pip install --no-deps --target /tmp/vega vega-datasets==0.9.0
python scripts/pack_pdmp.py /tmp/vega/vega_datasets/_data/airports.csv
"""

import argparse
from pathlib import Path

import numpy as np

from raytrain.data.points.files import read_points

PACK = Path(__file__).parents[1] / "raytrain/families/pdmp/data/airports.npz"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("airports_csv", type=Path)
    points = read_points(parser.parse_args().airports_csv, ["longitude", "latitude"])
    contiguous = ((points > (-125, 24)) & (points < (-66, 50))).all(axis=1)
    np.savez_compressed(PACK, points=points[contiguous].astype(np.float32))
    print(f"{PACK}: {contiguous.sum()} points")


if __name__ == "__main__":
    main()
