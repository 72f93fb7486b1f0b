"""Where the trajectories of a model end up, and from which starts."""
