"""Readers for files of points. None of them imports torch."""
