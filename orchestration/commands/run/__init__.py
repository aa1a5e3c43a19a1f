"""The driver of a sweep: it plans, starts an executor, monitors it, and publishes the results."""
