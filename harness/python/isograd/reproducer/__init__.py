"""Writes a script that shows a case's fault with PyTorch alone, and tries it."""

from isograd.reproducer.rank import main as main
