"""Synthetic training data for a composer, with exact layers and labels."""

from photograft.render.dataset import render_dataset

__all__ = ["render_dataset"]
