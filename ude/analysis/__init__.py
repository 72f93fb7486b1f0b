"""What can be learned from models, ensembles and fits."""
