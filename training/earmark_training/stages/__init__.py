"""One module for each thing that a bundle learns."""
