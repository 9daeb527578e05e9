"""The features, inputs and floors of `speed.py`."""
