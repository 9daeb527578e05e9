"""Directory-to-directory jobs, in separate modules so that cutting does not import the composer."""
