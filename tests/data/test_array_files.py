import io
import zipfile

import numpy as np
import pytest

from raytrain.errors import InputError
from raytrain.toolkit import read_arrays


@pytest.mark.parametrize("rows", [2 * 10**10, 10**15])
def test_a_header_that_claims_more_than_the_file_holds_is_refused(tmp_path, rows):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (rows,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as file:
        file.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match=r"a\.npz: .*npy or npz"):
        read_arrays(tmp_path / "a.npz")
