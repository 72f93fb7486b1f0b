"""The solve functions, the diffrax engine and the choice between the engines."""
