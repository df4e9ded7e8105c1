import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrain.training import checksums as module
from raytrain.training.checksums import checksums

DTYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int8])


@given(DTYPES, st.integers(2, 99), st.integers(0, 3), st.data())
def test_a_checksum_follows_the_values_and_not_where_they_lie(dtype, size, offset, data):
    values = torch.arange(1, size + 1).to(dtype)
    shifted, changed = torch.cat([values.new_zeros(offset), values])[offset:], values.clone()
    changed[data.draw(st.integers(0, size - 1))] = 0
    own = checksums({"a": values})
    assert checksums({"a": shifted}) == own
    assert all(checksums({"a": other}) != own for other in (changed, -values, values.flip(0)))


def test_parts_of_a_large_tensor_cannot_change_places_unnoticed():
    values = torch.arange(2 * module._WORDS_AT_ONCE)
    assert checksums({"a": values}) != checksums({"a": values.roll(module._WORDS_AT_ONCE)})
