"""Following an animal through a movie."""
