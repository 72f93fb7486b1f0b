"""Finds short formulas to take the place of a fit's networks."""
