"""Other tools' files: SBML models, PEtab problems and PEtab SciML networks."""
