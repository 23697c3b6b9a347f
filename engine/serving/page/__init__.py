"""The chat page at /. Its files are served as they are written, and name nothing outside the server."""
