"""The diffrax engine. It takes every model, and steps it with the solvers of diffrax."""
