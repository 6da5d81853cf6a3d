"""Alignment of serial sections."""
