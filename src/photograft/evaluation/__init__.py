"""Evaluation of cutters and composers against ground truth."""
