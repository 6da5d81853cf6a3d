"""From an image to the small, background-free copies that are registered."""
