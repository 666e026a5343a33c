"""File formats: from bytes to the tensors that they hold, and to whatever is wrong with them."""
