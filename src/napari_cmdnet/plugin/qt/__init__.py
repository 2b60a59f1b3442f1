"""Controls and background tasks that know nothing of layers."""
