"""The project folder: predictions, journals of corrections, and the pixels for training."""
