"""Comparing methods on cases with known truth. Only the methods themselves load torch."""
