"""What `register`, `align_stack` and `track` return: resampling, finishing, saving, loading."""
