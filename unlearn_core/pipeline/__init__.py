"""The one pipeline behind every front end: a request, its application, and the evaluation of the result."""
