"""Reading and writing images, annotations, models and reports."""
