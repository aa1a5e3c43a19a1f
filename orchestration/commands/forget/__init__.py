"""`unlearn forget --retain`: one request as a small sweep, in this process and with a temporary store."""
