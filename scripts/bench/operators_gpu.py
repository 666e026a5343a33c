"""`tensorcheck.ops` on a GPU, beside torch."""

import torch
from operators import main

if __name__ == "__main__":
    main("cuda", torch.cuda.get_device_name())
