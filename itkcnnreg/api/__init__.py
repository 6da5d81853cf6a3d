"""The public functions and their results: the workflows, joined to files and the report."""
