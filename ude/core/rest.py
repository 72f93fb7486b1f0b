"""The longest step of an explicit method while states are at rest. Both engines apply this rule.

A state at its equilibrium shows no error, however long the step. Its derivatives are not at rest,
and a step past the method's stability limit multiplies them by `(h * eigenvalue)**6`. So if a solve
starts with such states, power iteration finds the largest eigenvalue among them, and that limits
each step that follows one in which some state has stood still.

Where the mode decays, the limit starts short, to follow the transient, and grows to near the edge
of stability. A mode that swings or grows needs short steps throughout.
"""

STILL = 1e-6
"""The share of its size by which a state at rest may move in a step."""

PROBES = 8
"""The turns of power iteration, each one evaluation of the model."""

ALIGNED = -0.9
"""The cosine between the last two iterates below which the mode decays."""

DECAYING, LASTING = 3.0, 0.5
"""The most that `|h * eigenvalue|` may be."""

EARLY, RAMP = 1 / 6, 0.2
"""At time `s` the limit is the lesser of itself, and `EARLY` of itself plus `RAMP * s`."""
