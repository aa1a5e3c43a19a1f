"""From a checked sweep file to cells and the jobs that they need."""
