"""Samples, augmentation, the loss, the one training loop, and what to annotate next."""
