"""A traced model as a hybrid system: smooth within a mode, with guards that end the mode."""
