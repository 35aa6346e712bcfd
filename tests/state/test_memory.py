import pytest
import torch

from syncguard.state import memory

LARGE = memory._MIN_SHARED_BYTES + 11


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size", [0, 5, LARGE - 3, LARGE])
def test_one_changed_byte_is_seen_wherever_it_lies(size, threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    one = torch.arange(size + 1).to(torch.uint8)[1:]  # at an odd address
    other = one.clone()
    assert memory.same_bytes(one, other)
    for place in (0, size // 2, size - 4, size - 1) if size else ():
        other[place] += 1
        assert not memory.same_bytes(one, other), place
        other[place] -= 1
