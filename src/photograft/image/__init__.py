"""Image processing with NumPy, Pillow and OpenCV. Nothing here imports torch."""
