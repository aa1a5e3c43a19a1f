"""Reads lists of sample ids, and matches them and their duplicates to a data set's rows."""
