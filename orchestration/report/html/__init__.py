"""The self-contained HTML report: its page, templates, charts and glossary."""
