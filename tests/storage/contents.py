"""What the servers of these tests hold."""

import numpy as np

from tests.files import pack, planted, weights

VALUES = weights((3000, 3000))  # three requests
HEALTHY, BROKEN = pack({"w": VALUES}), pack({"w": planted(VALUES, (0, 5), np.nan)})
SMALL = pack({"w": planted(weights((8, 8)), (1, 2), np.nan)})


def contents(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}
