"""The experiments of both papers. Each fills a cell of their tables; `papers.py` runs them."""
