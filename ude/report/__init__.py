"""Tables, plots and pages: of one fit, and of several side by side."""
