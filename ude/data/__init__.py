"""Tables and the Dataset that they become."""
