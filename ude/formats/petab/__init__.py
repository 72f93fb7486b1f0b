"""PEtab v1 and v2, and the SciML extension: from tables to a likelihood and its optimum."""
