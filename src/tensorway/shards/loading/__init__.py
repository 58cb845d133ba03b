"""From a dataset to batches: the order, the position, the workers, and the trainers that drive them."""
