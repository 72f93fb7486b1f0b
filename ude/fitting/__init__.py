"""From a model and a Dataset to a fitted record."""
