import gc

import numpy as np
import pytest

import tensorcheck
from tensorcheck.collector import NEW_OBJECTS


@pytest.mark.parametrize(("threshold", "meanwhile"), [(500, NEW_OBJECTS), (0, 0), (10**6, 10**6)])
def test_a_job_leaves_the_collector_as_it_found_it(threshold, meanwhile):
    usual, seen = gc.get_threshold(), []
    gc.set_threshold(threshold)
    try:
        tensorcheck.scan({"x": np.ones(4)}, progress=lambda *_: seen.append(gc.get_threshold()[0]))
        with pytest.raises(TypeError):
            tensorcheck.scan(None)
        assert (set(seen), gc.get_threshold()) == ({meanwhile}, (threshold, *usual[1:]))
    finally:
        gc.set_threshold(*usual)
