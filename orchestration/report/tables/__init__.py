"""Results as Markdown, LaTeX and CSV tables, and the filters that select their rows."""
