"""Uncertainty beyond the curvature: draws from the posterior, and profile likelihoods."""
