"""The sweep file: parsing, validation, and the application of `compare`, `rules` and overrides."""
