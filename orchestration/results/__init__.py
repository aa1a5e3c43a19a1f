"""Result rows, rankings and notes: built from finished cells, and read back from the store."""
