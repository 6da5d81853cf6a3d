"""Registration of two images."""
