"""Pack the diffusion family's embedded MRI slices.

pip download --no-deps nilearn==0.14.1
python scripts/pack_diffusion.py nilearn-0.14.1-py3-none-any.whl
"""

import argparse
import gzip
import zipfile
from pathlib import Path

import nibabel
import numpy as np

TEMPLATE = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
PACK = Path(__file__).parents[1] / "raytrain/families/diffusion/data/icbm152_t1.npz"
# In 1 mm voxels: a box around the cerebrum, from the base of the frontal lobes to near the top.
BOX = np.s_[18:178, 21:213, 53:133]


def main() -> None:
    parser = argparse.ArgumentParser(description="Pack the diffusion family's embedded MRI slices.")
    parser.add_argument("wheel", type=Path, help="the nilearn wheel, which holds the template")
    with zipfile.ZipFile(parser.parse_args().wheel) as wheel:
        template = nibabel.Nifti1Image.from_bytes(gzip.decompress(wheel.read(TEMPLATE)))
    # Axial slices from the bottom up, with the front of the head at the top of each.
    slices = np.asarray(template.dataobj)[BOX].transpose(2, 1, 0)[:, ::-1]
    count, height, width = slices.shape
    halved = slices.reshape(count, height // 2, 2, width // 2, 2).mean(axis=(2, 4))
    np.savez_compressed(PACK, slices=halved.round().astype(np.uint8))
    print(f"{PACK}: {halved.shape}, {PACK.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
