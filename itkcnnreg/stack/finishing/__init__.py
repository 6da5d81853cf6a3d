"""What turns an aligned stack into the volume that the next tool needs."""
