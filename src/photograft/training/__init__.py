"""The training loop, its optimizer and checkpoints, and the stages of the cutter and the composer."""
