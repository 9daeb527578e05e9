"""The web page and the HTTP API: thin wrappers around `Cutter` and `Composer`."""
