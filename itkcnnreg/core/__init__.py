"""The engine's base, in any dimension: grids, masked images, transform models, the optimiser."""
