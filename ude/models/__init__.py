"""What a model is made of: parameters, networks and expressions."""
