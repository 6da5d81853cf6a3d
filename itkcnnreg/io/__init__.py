"""Files: images, series of sections, volumes, tables and output folders."""
