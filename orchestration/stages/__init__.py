"""The units of work. Each is a frozen description whose hash is the key of its result."""
