"""Renders results for the terminal, as an HTML report, and as Markdown, LaTeX and CSV tables."""
